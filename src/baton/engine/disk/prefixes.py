"""Moves a prefix between a table's pages and files, a page a file. It runs off the step loop, while the table is held.

A page's key is a hash of its namespace and of all the tokens up to its end. A state's key follows from its page's.
"""

import hashlib
import json
import time
from array import array
from collections.abc import Iterator
from itertools import takewhile

from baton.backends.base import Cache
from baton.backends.layer_cache import PAGE_TOKENS
from baton.engine.disk.files import BlockFiles, stored_bytes
from baton.engine.pool import Namespace, PageTable


class PrefixFiles:
    def __init__(self, files: BlockFiles, cache: Cache) -> None:
        self._files, self._cache = files, cache
        self._page_bytes = PAGE_TOKENS * cache.token_bytes
        self.stopping = False

    def find(self, namespace: Namespace, tokens: list[int]) -> int:
        """How many of the tokens seem to be on disk."""
        keys = list(takewhile(self._files.__contains__, _keys(namespace, tokens)))
        while keys and self._cache.state_bytes and _state_key(keys[-1]) not in self._files:
            keys.pop()
        return len(keys) * PAGE_TOKENS

    def read(self, table: PageTable, tokens: list[int], begin: int) -> int:
        """Fill the table from position `begin` on, and then its state. Returns how many tokens have their KV."""
        key = b""
        for page, key in enumerate(_keys(table.namespace, tokens)):
            first = max(begin, page * PAGE_TOKENS)
            if first < (page + 1) * PAGE_TOKENS:
                if self.stopping or (data := self._files.read(key, self._page_bytes)) is None:
                    return first
                rows = data.reshape(PAGE_TOKENS, self._cache.token_bytes)
                self._cache.write(table.pages, first, rows[first % PAGE_TOKENS :])
        if (
            self._cache.state_bytes
            and (state := self._files.read(_state_key(key), self._cache.state_bytes)) is not None
        ):
            self._cache.write_state(table.state, 0, state)
            table.state_tokens = len(tokens)
        return len(tokens)

    def write(self, table: PageTable, tokens: list[int]) -> None:
        """A page counts as used a moment before the one that it follows, so a prefix is dropped from its end."""
        now, key, state_bytes = time.time_ns(), b"", self._cache.state_bytes
        room = self._files.limit * 9 // 10 - (stored_bytes(state_bytes) if state_bytes else 0)
        for page, key in enumerate(_keys(table.namespace, tokens)):
            if self.stopping or (page + 1) * stored_bytes(self._page_bytes) > room:
                return
            if not self._files.touch(key, used := now - 1000 * page):
                rows = self._cache.read(table.pages, page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS)
                if not self._files.write(key, rows, used):
                    return
        used = now - 1000 * len(table.pages)
        if state_bytes and not self._files.touch(_state_key(key), used):
            self._files.write(_state_key(key), self._cache.read_state(table.state, 0, state_bytes), used)


def _keys(namespace: Namespace, tokens: list[int]) -> Iterator[bytes]:
    digest = hashlib.sha256(json.dumps(namespace).encode())
    for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        digest.update(array("I", tokens[end - PAGE_TOKENS : end]))
        yield digest.digest()


def _state_key(page_key: bytes) -> bytes:
    return hashlib.sha256(page_key + b"state").digest()
