"""The ends that connect to a listener: one for threads, and one for asyncio."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from typing import Generic, Self, TypeVar

from baton.wire.codec import Frame
from baton.wire.errors import PeerLost, WireError
from baton.wire.session import VERSION, Goodbye, Hello, Session, Terms, Welcome
from baton.wire.sockets import Socket, wait

T = TypeVar("T")

_BURST = 64  # messages that one `receive` takes, so that an event loop keeps turning


class Connection(Generic[T]):
    """Made by `Transport.connect`; one thread owns it. It never reconnects, so no message vanishes unnoticed."""

    def __init__(self, socket: Socket, terms: Terms, timeout: float | None) -> None:
        self._socket, self._terms = socket, terms
        self._session = Session(socket, b"", terms)
        self._inbox: list[T] = []
        self._welcome_by = math.inf if timeout is None else time.monotonic() + timeout
        self._lost: str | None = None
        self._closed = False
        self._drained = False  # the socket was empty and nothing was sent since, so its descriptors can be trusted
        self.address = socket.address
        self.descriptors = socket.descriptors
        self.established = False
        self._session.tell(Hello(VERSION, terms.token, terms.credit_step))

    @property
    def has_room(self) -> bool:
        return self._session.backlog <= self._terms.max_backlog

    def post(self, items: Sequence[object]) -> None:
        """One message, now, whatever the backlog: for small items, or after a look at `has_room`.

        Large arrays are not copied, so leave them unchanged until the listener has answered.
        """
        self._check()
        self._drained = False
        self._session.send(items)

    def send(self, items: Sequence[object]) -> None:
        """Wait until there is room, then `post`."""
        while not self.has_room:
            self._check()
            wait([self], None)
            self._pump()
        self.post(items)

    def receive(self, timeout: float | None = None) -> list[T]:
        """The items that are here; empty after `timeout` seconds. Raises `PeerLost` once the last is taken."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            self._pump()
            if self._inbox:
                inbox, self._inbox = self._inbox, []
                return inbox
            self._check()
            if (seconds := deadline - time.monotonic()) <= 0:
                return []
            wait([self], seconds)

    def due(self) -> float:
        return 0.0 if self._lost or (not self._drained and self._socket.pending()) else self._welcome_by

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._end("it was closed here", Goodbye("it closed the connection"))
            self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self) -> None:
        if self._lost:
            raise PeerLost(f"{'lost the' if self.established else 'no'} connection to {self.address}: {self._lost}")

    def _end(self, reason: str, goodbye: Goodbye | None = None) -> None:
        if not self._lost:
            self._lost = reason
            if goodbye:
                self._session.tell(goodbye)

    def _pump(self) -> None:
        self._drained = False
        for _ in range(_BURST):
            if self._lost or (message := self._socket.receive()) is None:
                self._drained = True
                break
            try:
                self._read(message[1])
            except WireError as error:
                self._end(error.message, Goodbye(error.message))
        if not self.established and time.monotonic() >= self._welcome_by:
            self._end("nothing answers there")

    def _read(self, frames: list[Frame]) -> None:
        if not frames:
            may_be_refused = not self.established and self.address.startswith("tcp://")
            self._end(_refusal(self._terms) if may_be_refused else "the other end is gone")
        elif (control := self._session.control(frames)) is None:
            self._inbox += self._session.items(frames)
        elif isinstance(control, Welcome):
            self.established, self._welcome_by = True, math.inf
        elif isinstance(control, Goodbye):
            self._end(f"this end was dropped: {control.reason}")


def _refusal(terms: Terms) -> str:
    """A failed CURVE handshake gives no reason, and looks like a death."""
    if not terms.token:
        return "it died, or it needs a cluster key and this end has none; set BATON_CLUSTER_KEY"
    return (
        "it died, or this end has a cluster key and it has another or none;"
        " both need the same BATON_CLUSTER_KEY and --trusted-network"
    )


class AsyncConnection(Generic[T]):
    """Made by `Transport.open`. The event loop calls back as items arrive: no task or thread lies between."""

    def __init__(
        self, connection: Connection[T], on_items: Callable[[list[T]], None], on_lost: Callable[[PeerLost], None]
    ) -> None:
        self._connection, self._on_items, self._on_lost = connection, on_items, on_lost
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._again: asyncio.Handle | None = None
        self._lost: PeerLost | None = None
        self._announced = False
        for descriptor in connection.descriptors:
            self._loop.add_reader(descriptor, self._read)
        self._look_again()

    @property
    def has_room(self) -> bool:
        return self._connection.has_room

    async def established(self, timeout: float | None) -> None:
        timer = None if timeout is None else self._loop.call_later(timeout + 0.01, self._read)
        try:
            await self._until(lambda: self._connection.established)
            self._announced = True
        except BaseException:
            self.close()
            raise
        finally:
            if timer:
                timer.cancel()

    def post(self, items: Sequence[object]) -> None:
        """One message, now, whatever the backlog: for cancels and other small items. Dropped if the peer is lost."""
        try:
            self._connection.post(items)
        except PeerLost:
            return  # `on_lost` tells of it
        if self._connection.due() == 0:  # sending can swallow a ZeroMQ descriptor's edge
            self._look_again()

    async def send(self, items: Sequence[object]) -> None:
        """Wait until there is room, then `post`. Raises `PeerLost`."""
        await self._until(lambda: self.has_room)
        self.post(items)

    def close(self) -> None:
        """No callback follows."""
        self._close(PeerLost(f"the connection to {self._connection.address} was closed"))

    def _close(self, error: PeerLost) -> None:
        if self._lost is None:
            self._lost = error
            for descriptor in self._connection.descriptors:
                self._loop.remove_reader(descriptor)
            self._connection.close()
            self._changed.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while self._lost is None and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self._lost:
            raise PeerLost(self._lost.message)

    def _look_again(self) -> None:
        if self._again is None:
            self._again = self._loop.call_soon(self._read)

    def _read(self) -> None:
        self._again = None
        if self._lost:
            return
        try:
            items = self._connection.receive(0)
        except PeerLost as error:
            self._close(error)
            if self._announced:
                self._on_lost(error)
            return
        self._changed.set()
        if self._connection.due() == 0:
            self._look_again()
        if items:
            self._on_items(items)
