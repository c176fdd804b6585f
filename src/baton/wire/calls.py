"""Calls and their replies over one connection: each reply finds the call that waits for it."""

import asyncio
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any, Generic, Self, TypeVar

from baton.wire.connection import AsyncConnection
from baton.wire.errors import PeerLost
from baton.wire.transport import Transport

T = TypeVar("T")


class Inbox(Generic[T]):
    """Hands its one reader all that has arrived. Tokens pass through here, so it is lighter than `asyncio.Queue`."""

    def __init__(self) -> None:
        self.items: list[T] = []  # arrived, and not yet taken
        self._error: Exception | None = None
        self._reader: asyncio.Future[None] | None = None

    def put(self, item: T) -> None:
        self.items.append(item)
        self._wake()

    def fail(self, error: Exception) -> None:
        """`take` raises it once the items are gone."""
        self._error = error
        self._wake()

    async def take(self) -> list[T]:
        """At least one item."""
        while not self.items:
            if self._error:
                raise self._error
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        items, self.items = self.items, []
        return items

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)


class Caller(Generic[T]):
    """`key` tells which call a reply belongs to. `on_stray` gets the replies that no open call has taken."""

    connection: AsyncConnection[T]

    def __init__(
        self,
        key: Callable[[T], Hashable] = attrgetter("id"),
        on_stray: Callable[[T], object] = lambda reply: None,
        on_lost: Callable[[PeerLost], object] = lambda error: None,
    ) -> None:
        self.lost: PeerLost | None = None
        self._key, self._on_stray, self._on_lost = key, on_stray, on_lost
        self._inboxes: dict[Hashable, Inbox[T]] = {}

    async def open(self, transport: Transport, address: str, replies: Any, timeout: float | None) -> Self:
        self.connection = await transport.open(address, replies, self._deliver, self._lose, timeout)
        return self

    def begin(self, key: Hashable, *items: object) -> Inbox[T]:
        """Send `items`, and collect the replies to `key` until `end`. This and the inbox raise `PeerLost`."""
        if self.lost:
            raise PeerLost(self.lost.message)
        self.connection.post(items)
        inbox = self._inboxes[key] = Inbox()
        return inbox

    def end(self, key: Hashable) -> None:
        if inbox := self._inboxes.pop(key, None):
            for reply in inbox.items:
                self._on_stray(reply)

    async def call(self, key: Hashable, item: object, cancel: object = None) -> T:
        """One item and its one reply. `cancel` is sent if the caller gives up before the reply has come."""
        inbox = self.begin(key, item)
        try:
            return (await inbox.take())[0]
        except asyncio.CancelledError:
            if cancel is not None and not inbox.items:
                self.connection.post([cancel])
            raise
        finally:
            self.end(key)

    def close(self) -> None:
        """Open calls raise `PeerLost`. `on_lost` is not called."""
        self.connection.close()
        self._fail_calls(PeerLost("the connection was closed"))

    def _deliver(self, replies: list[T]) -> None:
        for reply in replies:
            if inbox := self._inboxes.get(self._key(reply)):
                inbox.put(reply)
            else:
                self._on_stray(reply)

    def _lose(self, error: PeerLost) -> None:
        self._fail_calls(error)
        self._on_lost(error)

    def _fail_calls(self, error: PeerLost) -> None:
        self.lost = self.lost or error
        for inbox in self._inboxes.values():
            inbox.fail(PeerLost(self.lost.message))
