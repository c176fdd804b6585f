"""A worker's end: many peers, and no call that waits for one of them."""

import contextlib
import hmac
import logging
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Self, TypeVar

from baton.request.errors import SetupError
from baton.wire.codec import Frame
from baton.wire.errors import WireError
from baton.wire.session import VERSION, Credit, Goodbye, Hello, Session, Terms, Welcome
from baton.wire.sockets import Bell, Peer, Socket, wait

__all__ = ["Listener", "Lost", "Peer"]

T = TypeVar("T")
log = logging.getLogger(__name__)

_PROBE_SECONDS = 0.25  # a socket may learn that a peer is gone only by sending to it
_BURST = 1024  # messages that one `receive` takes, so that a flood cannot keep a worker from its work


@dataclass(frozen=True, slots=True)
class Lost:
    """The last item from a peer: it closed, died, stopped reading or sent a bad message."""

    reason: str


class Listener(Generic[T]):
    """Made by `Transport.listen`. One thread owns it, but any may call `wake`."""

    def __init__(self, socket: Socket, terms: Terms) -> None:
        self._socket, self._terms = socket, terms
        self._sessions: dict[Peer, Session] = {}
        self._inbox: list[tuple[Peer, T | Lost]] = []
        self._bell = Bell()
        self._woken = False
        self._next_probe = 0.0
        self.address = socket.address
        self._file = Path(self.address.removeprefix("ipc://")) if self.address.startswith("ipc:///") else None
        self.descriptors = [*socket.descriptors, self._bell.descriptor]

    @property
    def peers(self) -> list[Peer]:
        return list(self._sessions)

    def receive(self, timeout: float | None = None) -> list[tuple[Peer, T | Lost]]:
        """All the items that are here, in each peer's order. Empty after `timeout` seconds or a `wake`."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            now = time.monotonic()
            if now >= self._next_probe:
                self._next_probe = now + _PROBE_SECONDS
                self._restore_file()
                for session in self._sessions.values():
                    session.tell(Credit(0))
            for _ in range(_BURST):
                if (message := self._socket.receive()) is None:
                    break
                self._read(*message)
            if self._inbox or self._woken or now >= deadline:
                inbox, self._inbox, self._woken = self._inbox, [], False
                return inbox
            wait([self], deadline - now)

    def send(self, peer: Peer, items: Sequence[object]) -> None:
        """One message. A peer whose backlog is already over the limit is dropped; one that is lost is skipped.

        Large arrays are not copied, so leave them unchanged until the peer has them.
        """
        if (session := self._sessions.get(peer)) is None:
            return
        if session.backlog > self._terms.max_backlog:
            self.drop(peer, f"it left more than {self._terms.max_backlog} bytes unread")
        else:
            session.send(items)

    def backlog(self, peer: Peer) -> int:
        """Bytes sent that the peer has not read, to within 1 MiB. `receive` keeps it up to date."""
        return session.backlog if (session := self._sessions.get(peer)) else 0

    def drop(self, peer: Peer, reason: str) -> None:
        """End a connection. Both ends are told why."""
        if session := self._sessions.pop(peer, None):
            log.warning("dropped a connection to %s: %s", self.address, reason)
            session.tell(Goodbye(reason))
            self._inbox.append((peer, Lost(reason)))

    def wake(self) -> None:
        """Make the current or next `receive` return."""
        self._woken = True
        self._bell.ring()

    def due(self) -> float:
        self._bell.clear()  # it only ends a sleep; `_woken` is set before it rings
        if self._inbox or self._woken or self._socket.pending():
            return 0.0
        return self._next_probe if self._sessions or self._file else math.inf

    def close(self) -> None:
        self._sessions.clear()
        self._socket.close()
        self._bell.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _restore_file(self) -> None:
        """Cleaners remove old files from /tmp. The folder must be ours: another user could make it anew."""
        with contextlib.suppress(OSError, SetupError):
            if self._file and not self._file.exists() and self._file.parent.lstat().st_uid == os.getuid():
                self._socket.bind_again()

    def _read(self, peer: Peer, frames: list[Frame]) -> None:
        if (session := self._sessions.get(peer)) is None:
            if frames:
                self._greet(peer, frames)
            return
        try:
            control = session.control(frames) if frames else Goodbye("its connection closed")
            if control is None:
                self._inbox += [(peer, item) for item in session.items(frames)]
            elif isinstance(control, Goodbye):
                del self._sessions[peer]
                self._inbox.append((peer, Lost(control.reason)))
        except WireError as error:
            # Nobody can tell which requests the message was about, so all of this peer's must end.
            self.drop(peer, error.message)

    def _greet(self, peer: Peer, frames: list[Frame]) -> None:
        session = Session(self._socket, peer, self._terms)
        try:
            hello = session.control(frames)
        except WireError:
            hello = None
        if not isinstance(hello, Hello):
            session.tell(Goodbye("the connection is not open"))
        elif hello.version != VERSION:
            session.tell(Goodbye(f"it speaks protocol {hello.version}, and the listener {VERSION}"))
        elif not hmac.compare_digest(hello.token, self._terms.token):
            session.tell(Goodbye("its cluster key is not the listener's"))
        else:
            self._sessions[peer] = session
            session.tell(Welcome(self._terms.credit_step))
