"""Who holds which KV page, and which idle pages still hold a useful prefix. Integers only: storage is the backend's.

Computed pages form a tree for each namespace, with a page's tokens on the edge from its parent, so a match is exact
and no hash can collide. Whoever holds a page holds its ancestors, and lets go of them last, so the least recently used
idle page is always a leaf. If the model has states, a prefix serves only as far as the last one saved along it.
"""

import heapq
from array import array
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.step import Copy, PageCopy, StateCopy
from baton.engine.states import Saved, StatePool

Namespace = tuple[str, str]  # the fingerprint, which covers the model, its weights and the adapter, and a salt

_TOKENS = attrgetter("tokens")


class Found(NamedTuple):
    tokens: int  # that were reused
    copies: list[Copy]  # to be made before anything else is written
    matched: int  # tokens whose KV is cached, with a state or without


@dataclass(slots=True, eq=False)
class _Node:
    """A page that is never written again. One with fewer than PAGE_TOKENS tokens is only ever copied from."""

    page: int
    tokens: tuple[int, ...]
    parent: "_Node | None"
    holders: int = 0
    children: list["_Node"] = field(default_factory=list)  # sorted by tokens
    states: Saved = field(default_factory=dict)
    namespace: Namespace | None = None  # of a root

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
    """One holder's pages in token order. The first `shared` are in the tree, and the rest are its own.

    `pages` is replaced and never changed, so a step or a thread may keep the old one, and can tell by identity.
    """

    pages: "array[int]" = field(default_factory=lambda: array("i"))  # as a backend takes them
    shared: int = 0
    namespace: Namespace = ("", "")
    state: int = -1
    state_tokens: int = 0  # that the state has seen; 0 while it is of no use


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    def __init__(self, size: int, states: int = 0, on_evict: Callable[[int], None] = lambda tokens: None) -> None:
        """`on_evict` is told how many tokens each page had that is taken from the cache to make room."""
        self.size = size
        self.states = StatePool(states) if states else None
        self._on_evict = on_evict
        self._free = list(range(size))  # a heap: low pages go first, so memory is touched only as far as it is needed
        self._roots: dict[Namespace, _Node] = {}  # of the trees that have pages
        self._nodes: dict[int, _Node] = {}
        self._idle: OrderedDict[int, _Node] = OrderedDict()  # least recently used first
        self._promised: set[int] = set()  # in the tree already, but filled by the step being planned

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def cached(self) -> int:
        return len(self._idle)

    def acquire(self, table: PageTable, known: list[int], length: int, spare: int) -> Found | None:
        """Fill an empty table with pages for `length` tokens, reusing as much of the prefix `known` as is cached.

        None if fewer than `spare` pages would stay available, or there is no state for it.
        """
        path, matched = self._match(table.namespace, known)
        reused, saved = self._last_state(path, known, matched) if self.states else (matched, -1)
        whole, rest = divmod(reused, PAGE_TOKENS)
        if rest and path[whole + 1].page in self._promised:
            reused, rest = reused - rest, 0
        held = path[1 : whole + 1]
        if pages_for(length) - sum(node.holders > 0 for node in held) + spare > self.available:
            return None
        if self.states and not self.states.available:
            return None
        copies: list[Copy] = []
        for node in held:
            self._hold(node)
        table.pages, table.shared = array("i", [node.page for node in held]), whole
        if self.states:
            if reused:
                self.states.touch(saved)
            table.state, table.state_tokens = self.states.take(), reused
            copies += [StateCopy(saved, table.state, reused)] if reused else []
        if rest and path[whole + 1].page in self._idle:
            self._idle.move_to_end(path[whole + 1].page)
        self.grow(table, length)
        copies += [PageCopy(path[whole + 1].page, table.pages[whole])] if rest else []
        return Found(reused, copies, matched)

    def peek(self, namespace: Namespace, known: list[int]) -> int:
        """How many tokens `acquire` would reuse."""
        path, matched = self._match(namespace, known)
        return self._last_state(path, known, matched)[0] if self.states else matched

    def room_in(self, table: PageTable, spare: int) -> int:
        """For how many tokens the table could grow."""
        return (len(table.pages) + max(0, self.available - spare)) * PAGE_TOKENS

    def shrink(self, table: PageTable, length: int) -> None:
        """Take back the room beyond `length` tokens, which is not shared."""
        kept = max(pages_for(length), table.shared)
        table.pages, spare = table.pages[:kept], table.pages[kept:]
        for page in spare:
            heapq.heappush(self._free, page)

    def grow(self, table: PageTable, length: int) -> bool:
        """Give the table room for `length` tokens, or change nothing."""
        missing = pages_for(length) - len(table.pages)
        if missing > self.available:
            return False
        while len(self._free) < missing:
            self._on_evict(self._evict())
        table.pages = table.pages + array("i", [heapq.heappop(self._free) for _ in range(missing)])
        return True

    def share(self, table: PageTable, tokens: list[int], computed: int, promised: bool = False) -> None:
        """Put the table's full pages in the tree. A page that is there already takes the place of its twin.

        `promised` pages are filled by the coming step. That step may read them, but they cannot be copied or given up.
        """
        node, twins = self._tip(table), {}
        while (table.shared + 1) * PAGE_TOKENS <= computed:
            start, page = table.shared * PAGE_TOKENS, table.pages[table.shared]
            content, parent = tuple(tokens[start : start + PAGE_TOKENS]), node
            node, length = parent.closest(content)
            if length < PAGE_TOKENS:
                node = self._insert(parent, page, content)
                if promised:
                    self._promised.add(page)
            elif promised:
                break
            else:
                heapq.heappush(self._free, page)
                twins[page] = node.page
            self._hold(node)
            table.shared += 1
        if twins:
            table.pages = array("i", [twins.get(page, page) for page in table.pages])

    def settle(self) -> None:
        """The step that fills the promised pages has been launched, and all that follows waits for it."""
        self._promised.clear()

    def save_state(self, state: int, table: PageTable, tokens: list[int], seen: int, likely: bool = True) -> None:
        """Hand over a state that has seen the first `seen` tokens of a table, whose full pages are shared."""
        assert self.states
        whole = seen // PAGE_TOKENS
        node = self._nodes[table.pages[whole - 1]] if whole else self._roots[table.namespace]
        self.states.save(state, node.states, tuple(tokens[whole * PAGE_TOKENS : seen]), likely)

    def release(self, table: PageTable, tokens: list[int], computed: int) -> None:
        """Empty the table. The KV of its first `computed` tokens stays cached, and so does its state."""
        self.share(table, tokens, computed)
        own, parent = list(table.pages[table.shared :]), self._tip(table)
        tail = tuple(tokens[table.shared * PAGE_TOKENS : computed])
        if parent.closest(tail)[1] < len(tail):
            page = own.pop(0)
            self._idle[page] = self._insert(parent, page, tail)
        if self.states and 0 < table.state_tokens <= computed:
            self.save_state(table.state, table, tokens, table.state_tokens)
        elif self.states:
            self.states.free(table.state)
        for page in own:
            heapq.heappush(self._free, page)
        for page in reversed(table.pages[: table.shared]):
            node = self._nodes[page]
            node.holders -= 1
            if not node.holders:
                self._idle[page] = node
        table.pages, table.shared, table.state, table.state_tokens = array("i"), 0, -1, 0

    def forget_cached(self) -> None:
        while self._idle:
            self._evict()

    def audit(self, tables: Iterable[PageTable]) -> None:
        """Raise unless the pool's books agree with these tables, which are all that there are."""
        tables = list(tables)
        if self.states:
            self.states.audit([table.state for table in tables if table.state >= 0])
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

    def _match(self, namespace: Namespace, known: list[int]) -> tuple[list[_Node], int]:
        """The root and the pages that hold a prefix of `known`, the last perhaps in part, and that prefix's length."""
        path, matched = [self._root(namespace)], 0
        while True:
            node, length = path[-1].closest(tuple(known[matched : matched + PAGE_TOKENS]))
            matched += length
            path.append(node)
            if length < PAGE_TOKENS:
                return path, matched

    def _last_state(self, path: list[_Node], known: list[int], matched: int) -> tuple[int, int]:
        """The longest prefix that has both its KV and a saved state, and that state."""
        for whole in range(matched // PAGE_TOKENS, -1, -1):
            start, saved = whole * PAGE_TOKENS, path[whole].states
            for tail in sorted(saved, key=len, reverse=True):
                end = start + len(tail)
                copyable = not tail or (end <= matched and path[whole + 1].page not in self._promised)
                if copyable and tuple(known[start:end]) == tail:
                    return end, saved[tail]
        return 0, -1

    def _root(self, namespace: Namespace) -> _Node:
        return self._roots.get(namespace) or _Node(-1, (), None, namespace=namespace)

    def _tip(self, table: PageTable) -> _Node:
        return self._nodes[table.pages[table.shared - 1]] if table.shared else self._root(table.namespace)

    def _hold(self, node: _Node) -> None:
        self._idle.pop(node.page, None)
        node.holders += 1

    def _insert(self, parent: _Node, page: int, tokens: tuple[int, ...]) -> _Node:
        node = self._nodes[page] = _Node(page, tokens, parent)
        if parent.namespace is not None:
            self._roots[parent.namespace] = parent
        insort(parent.children, node, key=_TOKENS)
        return node

    def _evict(self) -> int:
        """Frees the least recently used idle page, and returns how many tokens it had."""
        page, node = self._idle.popitem(last=False)
        parent = node.parent
        assert parent is not None
        del parent.children[bisect_left(parent.children, node.tokens, key=_TOKENS)], self._nodes[page]
        heapq.heappush(self._free, page)
        if self.states:
            self.states.forget(node.states)
        if parent.namespace is not None and not parent.children:
            del self._roots[parent.namespace]
            if self.states:
                self.states.forget(parent.states)
        return len(node.tokens)
