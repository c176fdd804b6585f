"""A guess at what an engine has cached, from the prompts that were sent to it. A wrong guess only costs time."""

from collections import OrderedDict

BLOCK = 16  # tokens


def block_hashes(tokens: list[int]) -> list[int]:
    """One hash for each whole block, of all tokens up to that block's end."""
    hashes, value = [], 0
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        value = hash((value, *tokens[end - BLOCK : end]))
        hashes.append(value)
    return hashes


class PrefixIndex:
    def __init__(self, kv_tokens: int = 0) -> None:
        self._capacity = kv_tokens // BLOCK
        self._blocks: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def add(self, hashes: list[int]) -> None:
        for value in reversed(hashes):  # so that a prompt is forgotten from its end, as in an engine
            self._blocks[value] = None
            self._blocks.move_to_end(value)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def match(self, hashes: list[int]) -> int:
        """How many leading tokens are known."""
        for count, value in enumerate(hashes):
            if value not in self._blocks:
                return count * BLOCK
        return len(hashes) * BLOCK
