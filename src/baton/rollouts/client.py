"""The blocking and the async client. Both hand `QueueSession`'s operations to one background thread."""

import contextlib
import functools
import os
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypedDict, TypeVar, Unpack

from baton.rollouts import background
from baton.rollouts.batch import Batch
from baton.rollouts.messages import Take
from baton.rollouts.session import QueueSession

P = ParamSpec("P")
T = TypeVar("T")
Operation = Callable[Concatenate[QueueSession, P], Coroutine[Any, Any, T]]


class TakeOptions(TypedDict, total=False):
    timeout: float | None
    group: int
    min_size: int | None
    sampler: str
    rank: int
    ranks: int


def connect(address: str, *, key: str | None = None, trusted_network: bool = False, timeout: float = 30) -> "Queue":
    """Waits up to `timeout` seconds for the queue to answer. `key` defaults to BATON_CLUSTER_KEY; "" is none."""
    queue = Queue(address, key, trusted_network)
    background.run(queue._session.connect(timeout))
    return queue


async def connect_async(
    address: str, *, key: str | None = None, trusted_network: bool = False, timeout: float = 30
) -> "AsyncQueue":
    """As `connect`."""
    queue = AsyncQueue(address, key, trusted_network)
    await background.run_async(queue._session.connect(timeout))
    return queue


def _close_unused(session: QueueSession, pid: int) -> None:
    if pid == os.getpid():
        background.submit(session.close())


class _QueueClient:
    """Safe to share between threads. After a fork, or when unpickled, it opens connections of its own."""

    def __init__(self, address: str, key: str | None = None, trusted_network: bool = False) -> None:
        self.address = address
        self._key, self._trusted_network = key, trusted_network
        self._sessions: dict[int, QueueSession] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.address, self._key, self._trusted_network)

    @property
    def _session(self) -> QueueSession:
        if (pid := os.getpid()) not in self._sessions:
            key = (os.environ.get("BATON_CLUSTER_KEY") if self._key is None else self._key) or None
            session = self._sessions.setdefault(pid, QueueSession(self.address, key, encrypt=not self._trusted_network))
            weakref.finalize(self, _close_unused, session, pid).atexit = False
        return self._sessions[pid]

    def _abandon(self, holds: list[int]) -> None:
        session = self._session

        async def after_the_cancelled_take() -> None:
            for hold in holds:
                session.abandon(hold)

        background.submit(after_the_cancelled_take())


def _blocking(operation: Operation[P, T]) -> Callable[Concatenate["Queue", P], T]:
    @functools.wraps(operation)
    def method(self: "Queue", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return background.run(operation(self._session, *args, **kwargs))

    return method


def _awaitable(operation: Operation[P, T]) -> Callable[Concatenate["AsyncQueue", P], Coroutine[Any, Any, T]]:
    @functools.wraps(operation)
    async def method(self: "AsyncQueue", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await background.run_async(operation(self._session, *args, **kwargs))

    return method


class Lease(Batch):
    """A batch that is held until `ack` or `release`. A `with` block acknowledges it, or on an error releases it."""

    def __init__(self, batch: Batch, queue: "Queue", hold: int) -> None:
        super().__init__(**vars(batch))
        self._queue = queue
        self._hold: int | None = hold
        self._leased = list(batch.rows)

    def ack(self) -> None:
        """Mark the rows consumed. Raises `LeaseLost` if they have gone back to the task meanwhile."""
        self._settle(consumed=True)

    def release(self) -> None:
        """Give the rows back, for the task's next take."""
        self._settle(consumed=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is GeneratorExit and self._hold is not None:
            # A generator is closed when it is collected: perhaps at exit or on the client's thread, so do not wait.
            self._queue._abandon([self._hold])
            self._hold = None
        self._settle(consumed=error is None)

    def _settle(self, consumed: bool) -> None:
        hold, self._hold = self._hold, None
        if hold is not None:
            try:
                background.run(self._queue._session.settle(hold, self.partition, self._leased, consumed))
            except KeyboardInterrupt:
                self._queue._abandon([hold])
                raise


class Queue(_QueueClient):
    put = _blocking(QueueSession.put)
    get = _blocking(QueueSession.get)
    clear = _blocking(QueueSession.clear)
    status = _blocking(QueueSession.status)
    tokens = _blocking(QueueSession.tokens)
    save = _blocking(QueueSession.save)
    load = _blocking(QueueSession.load)
    close = _blocking(QueueSession.close)

    def take(
        self,
        partition: str,
        task: str,
        fields: Sequence[str],
        size: int,
        *,
        fetch: bool = True,
        **options: Unpack[TakeOptions],
    ) -> Lease:
        """Wait for `size` rows that have all of `fields` and that `task` has not had, or raise `TimeoutError`."""
        request, holds = Take(partition, task, fields, size, **options), list[int]()
        try:
            batch = background.run(self._session.take(request, fetch, holds))
        except BaseException:
            self._abandon(holds)
            raise
        return Lease(batch, self, holds[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncQueue(_QueueClient):
    put = _awaitable(QueueSession.put)
    get = _awaitable(QueueSession.get)
    clear = _awaitable(QueueSession.clear)
    status = _awaitable(QueueSession.status)
    tokens = _awaitable(QueueSession.tokens)
    save = _awaitable(QueueSession.save)
    load = _awaitable(QueueSession.load)
    close = _awaitable(QueueSession.close)

    @contextlib.asynccontextmanager
    async def take(
        self,
        partition: str,
        task: str,
        fields: Sequence[str],
        size: int,
        *,
        fetch: bool = True,
        **options: Unpack[TakeOptions],
    ) -> AsyncIterator[Batch]:
        """As `Queue.take`, for `async with`."""
        request, holds = Take(partition, task, fields, size, **options), list[int]()
        try:
            batch = await background.run_async(self._session.take(request, fetch, holds))
            rows = list(batch.rows)
            yield batch
            await background.run_async(self._session.settle(holds[0], partition, rows, consumed=True))
        except BaseException:
            self._abandon(holds)
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
