"""The step loop's side of the disk: it only holds pages, while threads look for, read and write their files."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from baton.backends.layer_cache import PAGE_TOKENS
from baton.engine.disk.files import BlockFiles
from baton.engine.disk.prefixes import PrefixFiles
from baton.engine.jobs import Job
from baton.engine.pool import Namespace, PageTable
from baton.engine.runner import Runner
from baton.engine.scheduler import Scheduler

LEAST_TOKENS = 64  # fewer are computed as quickly
MOST_UNWRITTEN = 256  # prefixes. If the disk is slower than the engine, the oldest are left out
CLOSING_SECONDS = 3.0


@dataclass
class _Transfer:
    table: PageTable
    tokens: list[int]
    cached: int  # when it began
    done: Future[Any]


class DiskTier:
    def __init__(self, folder: str, limit: int, scheduler: Scheduler[Job], runner: Runner, wake: Callable[[], None]):
        self.restored_tokens = 0
        self._files = PrefixFiles(BlockFiles(folder, limit), runner.cache)
        self._scheduler, self._pool, self._runner, self._wake = scheduler, scheduler.pool, runner, wake
        self._finder, self._reader, self._writer = (ThreadPoolExecutor(1, "kv-disk") for _ in range(3))
        self._arrivals: list[tuple[Job, Future[int]]] = []
        self._unwritten: deque[tuple[Namespace, list[int]]] = deque(maxlen=MOST_UNWRITTEN)
        self._reading: tuple[Job, _Transfer] | None = None
        self._writing: _Transfer | None = None

    @property
    def tables(self) -> list[PageTable]:
        return [transfer.table for transfer in (self._reading and self._reading[1], self._writing) if transfer]

    def restore(self, job: Job) -> None:
        """Adds it to the scheduler, once what the disk has of its prefix is cached."""
        known = job.tokens[: job.reusable]
        if len(known) - self._pool.peek(job.table.namespace, known) < LEAST_TOKENS:
            self._scheduler.add(job)
        else:
            self._arrivals.append((job, self._start(self._finder, self._files.find, job.table.namespace, known)))

    def keep(self, job: Job) -> None:
        """Write what it has computed, in time. With states, only as far as each one that is likely to be asked for."""
        ends = [end for end, likely in job.saves.items() if likely] if self._pool.states else [job.computed]
        for end in sorted(ends):
            prefix = job.table.namespace, job.tokens[: end - end % PAGE_TOKENS]
            if LEAST_TOKENS <= end <= job.computed and not (self._unwritten and self._unwritten[-1] == prefix):
                self._unwritten.append(prefix)

    def poll(self) -> None:
        if self._reading and self._reading[1].done.done():
            (job, read), self._reading = self._reading, None
            self._pool.release(read.table, read.tokens, read.done.result())
            self.restored_tokens += max(0, self._pool.peek(read.table.namespace, read.tokens) - read.cached)
            self._add(job)
        self._arrivals = [
            (job, found) for job, found in self._arrivals if not (found.done() and self._read(job, found))
        ]
        if self._writing and self._writing.done.done():
            written, self._writing = self._writing, None
            self._pool.release(written.table, written.tokens, len(written.tokens))
        while self._unwritten and not self._writing:
            self._write(*self._unwritten.popleft())

    def close(self) -> None:
        """What is due gets a moment to reach the disk."""
        deadline = time.monotonic() + CLOSING_SECONDS
        self._arrivals.clear()
        self.poll()
        while self._writing and wait([self._writing.done], deadline - time.monotonic()).done:
            self.poll()
        self._files.stopping = True
        for threads in (self._finder, self._reader, self._writer):
            threads.shutdown(cancel_futures=True)

    def _start(self, threads: ThreadPoolExecutor, work: Callable[..., Any], *arguments: object) -> Future[Any]:
        future = threads.submit(work, *arguments)
        future.add_done_callback(lambda _: self._wake())
        return future

    def _add(self, job: Job) -> None:
        if job.live:
            self._scheduler.add(job)

    def _read(self, job: Job, found: Future[int]) -> bool:
        """False if it must wait for the reader. One at a time, so a prefix that several want is read once."""
        tokens, table = job.tokens[: found.result()], PageTable(namespace=job.table.namespace)
        if job.live and len(tokens) - self._pool.peek(table.namespace, tokens) >= PAGE_TOKENS:
            if self._reading:
                return False
            if held := self._pool.acquire(table, tokens, len(tokens), len(self._scheduler.running)):
                self._runner.copy(held.copies)
                done = self._start(self._reader, self._files.read, table, tokens, held.tokens)
                self._reading = job, _Transfer(table, tokens, held.tokens, done)
                return True
        self._add(job)
        return True

    def _write(self, namespace: Namespace, tokens: list[int]) -> None:
        """Some of it may have been evicted meanwhile."""
        cached, table = self._pool.peek(namespace, tokens), PageTable(namespace=namespace)
        tokens = tokens[: cached - cached % PAGE_TOKENS]
        whole = len(tokens) >= LEAST_TOKENS and self._pool.peek(namespace, tokens) == len(tokens)
        if whole and (held := self._pool.acquire(table, tokens, len(tokens), 0)):
            self._runner.copy(held.copies)
            self._writing = _Transfer(
                table, tokens, held.tokens, self._start(self._writer, self._files.write, table, tokens)
            )
