"""Turns a plan into arithmetic. This is the one place where page numbers meet KV storage."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from baton.backends.base import PAGE_TOKENS, Backend, Draw, Span
from baton.backends.ops import Network
from baton.engine.jobs import Job, Outcome
from baton.engine.pool import Copy, PageTable, pages_for
from baton.engine.scheduler import Plan


def _slots(pages: Sequence[int], begin: int, end: int) -> NDArray[np.int32]:
    first = begin // PAGE_TOKENS
    page, offset = np.divmod(np.arange(begin, end), PAGE_TOKENS)
    slots = np.array(pages[first : pages_for(end)], np.int64)[page - first] * PAGE_TOKENS + offset
    return np.asarray(slots, np.int32)


class Runner:
    def __init__(self, backend: Backend, network: Network, pages: int, vocab_size: int) -> None:
        self.token_bytes = network.kv_shape.token_bytes
        self.computed_tokens = 0
        self._backend = backend
        self._vocab_size = vocab_size
        self._cache = backend.kv_cache(network.kv_shape, pages)
        self.use(network)

    def use(self, network: Network) -> None:
        self._executor = self._backend.executor(network, self._cache, self._vocab_size)

    def run(self, plan: Plan[Job]) -> list[Sequence[Outcome]]:
        """The outcomes of each piece of work's draws."""
        for copy in plan.copies:
            self.copy(copy)
        spans: list[Span] = []
        draws: list[Draw] = []
        bounds = []
        for job, start, end in plan.work:
            first = len(draws)
            if start < end:
                draws += job.draws(start, end)
                spans.append(Span(job.tokens[start:end], start, job.table.pages, len(draws) - first))
                self.computed_tokens += end - start
            bounds.append((first, len(draws)))
        outcomes = self._executor.step(spans, draws) if spans else []
        return [outcomes[first:last] for first, last in bounds]

    def copy(self, copy: Copy) -> None:
        rows = self._cache.read(_slots([copy.source], 0, copy.tokens))
        self._cache.write(_slots([copy.target], 0, copy.tokens), rows)

    def read(self, table: PageTable, begin: int, end: int) -> NDArray[np.uint16]:
        return self._cache.read(_slots(table.pages, begin, end))

    def write(self, table: PageTable, begin: int, rows: NDArray[np.uint16]) -> None:
        self._cache.write(_slots(table.pages, begin, begin + len(rows)), rows)
