"""Who holds which KV page, and which idle pages still hold a useful prefix. Integers only: storage is the backend's.

Computed pages form a tree, with a page's tokens on the edge from its parent, so a match is exact and no hash can
collide. Whoever holds a page holds its ancestors, and lets go of them last, so the least recently used idle page
is always a leaf.
"""

import heapq
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from baton.backends.base import PAGE_TOKENS

_TOKENS = attrgetter("tokens")


class Copy(NamedTuple):
    """The first tokens of one page, to be copied to another before anything else is written."""

    source: int
    target: int
    tokens: int


@dataclass(slots=True, eq=False)
class _Node:
    """A page that is never written again. One with fewer than PAGE_TOKENS tokens is only ever copied from."""

    page: int
    tokens: tuple[int, ...]
    parent: "_Node | None"
    holders: int = 0
    children: list["_Node"] = field(default_factory=list)  # sorted by tokens

    def closest(self, tokens: tuple[int, ...]) -> tuple["_Node", int]:
        """The child that shares the longest start with `tokens`, and that length, which may be 0."""
        index = bisect_left(self.children, tokens, key=_TOKENS)
        best, longest = self, 0
        for child in self.children[max(index - 1, 0) : index + 1]:
            if child.tokens == tokens:
                return child, len(tokens)
            length = 0
            for ours, theirs in zip(child.tokens, tokens, strict=False):
                if ours != theirs:
                    break
                length += 1
            if length > longest:
                best, longest = child, length
        return best, longest


@dataclass(slots=True, eq=False)
class PageTable:
    """One holder's pages in token order. The first `shared` are in the tree, and the rest are its own."""

    pages: list[int] = field(default_factory=list)
    shared: int = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size))  # a heap: low pages go first, so memory is touched only as far as it is needed
        self._root = _Node(-1, (), None)
        self._nodes: dict[int, _Node] = {}
        self._idle: OrderedDict[int, _Node] = OrderedDict()  # least recently used first
        self._promised: set[int] = set()  # in the tree already, but filled by the step being planned

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def cached(self) -> int:
        return len(self._idle)

    def acquire(self, table: PageTable, known: list[int], length: int, spare: int) -> tuple[int, Copy | None] | None:
        """Fill an empty table with pages for `length` tokens, reusing as much of the prefix `known` as is cached.

        Returns how many tokens were reused, or None if fewer than `spare` pages would stay available.
        """
        node, path = self._root, list[_Node]()
        while True:
            start = len(path) * PAGE_TOKENS
            node, rest = node.closest(tuple(known[start : start + PAGE_TOKENS]))
            if rest < PAGE_TOKENS:
                break
            path.append(node)
        if pages_for(length) - sum(held.holders > 0 for held in path) + spare > self.available:
            return None
        for held in path:
            self._hold(held)
        table.pages, table.shared = [held.page for held in path], len(path)
        copies = rest > 0 and node.page not in self._promised
        if copies and node.page in self._idle:
            self._idle.move_to_end(node.page)
        self.grow(table, length)
        return (start + rest, Copy(node.page, table.pages[len(path)], rest)) if copies else (start, None)

    def grow(self, table: PageTable, length: int) -> bool:
        """Give the table room for `length` tokens, or change nothing."""
        missing = pages_for(length) - len(table.pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            table.pages.append(heapq.heappop(self._free) if self._free else self._evict())
        return True

    def share(self, table: PageTable, tokens: list[int], computed: int, promised: bool = False) -> None:
        """Put the table's full pages in the tree. A page that is there already takes the place of its twin.

        `promised` pages are filled by the coming step. That step may read them, but they cannot be copied or given up.
        """
        while (table.shared + 1) * PAGE_TOKENS <= computed:
            start, page = table.shared * PAGE_TOKENS, table.pages[table.shared]
            content, parent = tuple(tokens[start : start + PAGE_TOKENS]), self._tip(table)
            node, length = parent.closest(content)
            if length < PAGE_TOKENS:
                node = self._insert(parent, page, content)
                if promised:
                    self._promised.add(page)
            elif promised:
                return
            else:
                heapq.heappush(self._free, page)
                table.pages[table.shared] = node.page
            self._hold(node)
            table.shared += 1

    def settle(self) -> None:
        """The promised pages are filled."""
        self._promised.clear()

    def release(self, table: PageTable, tokens: list[int], computed: int) -> None:
        """Empty the table. The KV of its first `computed` tokens stays cached."""
        self.share(table, tokens, computed)
        own, parent = table.pages[table.shared :], self._tip(table)
        tail = tuple(tokens[table.shared * PAGE_TOKENS : computed])
        if parent.closest(tail)[1] < len(tail):
            page = own.pop(0)
            self._idle[page] = self._insert(parent, page, tail)
        for page in own:
            heapq.heappush(self._free, page)
        for page in reversed(table.pages[: table.shared]):
            node = self._nodes[page]
            node.holders -= 1
            if not node.holders:
                self._idle[page] = node
        table.pages, table.shared = [], 0

    def forget_cached(self) -> None:
        while self._idle:
            heapq.heappush(self._free, self._evict())

    def audit(self, tables: Iterable[PageTable]) -> None:
        """Raise unless the pool's books agree with these tables, which are all that there are."""
        own: list[int] = []
        holders: Counter[int] = Counter()
        for table in tables:
            holders.update(table.pages[: table.shared])
            own += table.pages[table.shared :]
        if sorted([*self._free, *self._nodes, *own]) != list(range(self.size)):
            raise RuntimeError("a KV page was lost or given out twice")
        for page, node in self._nodes.items():
            if node.holders != holders[page] or (page in self._idle) == bool(node.holders):
                raise RuntimeError(f"KV page {page} counts {node.holders} holders and has {holders[page]}")
        evicted: set[_Node] = set()
        for node in self._idle.values():
            if not evicted.issuperset(node.children):
                raise RuntimeError(f"KV page {node.page} would be evicted before a page that follows it")
            evicted.add(node)

    def _tip(self, table: PageTable) -> _Node:
        return self._nodes[table.pages[table.shared - 1]] if table.shared else self._root

    def _hold(self, node: _Node) -> None:
        self._idle.pop(node.page, None)
        node.holders += 1

    def _insert(self, parent: _Node, page: int, tokens: tuple[int, ...]) -> _Node:
        node = self._nodes[page] = _Node(page, tokens, parent)
        insort(parent.children, node, key=_TOKENS)
        return node

    def _evict(self) -> int:
        page, node = self._idle.popitem(last=False)
        assert node.parent is not None
        siblings = node.parent.children
        del siblings[bisect_left(siblings, node.tokens, key=_TOKENS)], self._nodes[page]
        return page
