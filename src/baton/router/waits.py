"""Two ways to wait: for items, and until something else goes wrong."""

import asyncio
from types import TracebackType
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """Hands its one reader all that has arrived. Tokens pass through here, so it is lighter than `asyncio.Queue`."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._reader: asyncio.Future[None] | None = None

    @property
    def has_items(self) -> bool:
        return bool(self._items)

    def put(self, item: T) -> None:
        self._items.append(item)
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    async def take(self) -> list[T]:
        if not self._items:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        items, self._items = self._items, []
        return items


class Tripwire:
    """A block that `trip` ends from outside with an error, whatever it is waiting for."""

    def __init__(self) -> None:
        self._scope = asyncio.timeout(None)
        self._error: Exception | None = None
        self._armed = False

    def trip(self, error: Exception) -> None:
        if self._armed and self._error is None:
            self._error = error
            self._scope.reschedule(0)

    async def __aenter__(self) -> "Tripwire":
        await self._scope.__aenter__()
        self._armed = True
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._armed = False
        try:
            await self._scope.__aexit__(kind, error, trace)
        except TimeoutError:
            assert self._error is not None
            raise self._error from None
