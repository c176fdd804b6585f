"""A guess at what an engine has cached, from the prompts that were sent to it. A wrong guess only costs time."""

import bisect
from collections import OrderedDict

BLOCK = 16  # tokens


def block_hashes(tokens: list[int], adapter: str = "", cache_salt: str = "") -> list[int]:
    """One hash for each whole block, of the namespace and all tokens up to that block's end."""
    hashes, value = [], hash((adapter, cache_salt))
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        value = hash((value, *tokens[end - BLOCK : end]))
        hashes.append(value)
    return hashes


class PrefixIndex:
    def __init__(self, kv_tokens: int = 0) -> None:
        self._capacity = kv_tokens // BLOCK
        self._blocks: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._last_added: list[int] = []

    def add(self, hashes: list[int]) -> None:
        if hashes is self._last_added:  # another choice of the same prompt
            return
        self._last_added = hashes
        for value in reversed(hashes):  # so that a prompt is forgotten from its end, as in an engine
            self._blocks[value] = None
            self._blocks.move_to_end(value)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def match(self, hashes: list[int]) -> int:
        """How many leading tokens are known. A block is never kept longer than those before it."""
        return BLOCK * bisect.bisect_left(hashes, True, key=lambda value: value not in self._blocks)
