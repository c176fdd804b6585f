"""All that a transport must supply: sockets that move frames in order and never block."""

import contextlib
import os
import select
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from baton.wire.codec import Frame

Peer = bytes


class Socket(ABC):
    """Either listens, and has many peers, or connects, and has one: `b""`. One thread owns it."""

    address: str  # with the real port, if a free one was asked for
    descriptors: Sequence[int]  # one turns readable when `receive` may have news, once it has returned None

    @abstractmethod
    def send(self, peer: Peer, frames: Sequence[Frame]) -> None:
        """Queue a message. A peer that turns out to be gone is reported by `receive`."""

    @abstractmethod
    def receive(self) -> tuple[Peer, list[Frame]] | None:
        """The next message, if one is here. No frames mean that the peer is gone, after all that it sent."""

    @abstractmethod
    def pending(self) -> bool:
        """Whether `receive` has news."""

    @abstractmethod
    def close(self) -> None:
        """Queued messages get a moment to leave."""

    def bind_again(self) -> None:
        """A listening socket's file was removed: make it anew, and keep the peers. Raises `SetupError`."""
        raise NotImplementedError


class Bell:
    """A descriptor that any thread, or a signal handler, can make readable."""

    def __init__(self) -> None:
        ends = os.pipe()
        for end in ends:
            os.set_blocking(end, False)
        self._reader, self._writer = os.fdopen(ends[0], "rb", 0), os.fdopen(ends[1], "wb", 0)
        self.descriptor = ends[0]

    def ring(self) -> None:
        with contextlib.suppress(ValueError, OSError):  # closed meanwhile
            self._writer.write(b"\0")

    def clear(self) -> None:
        self._reader.read(65536)

    def close(self) -> None:
        self._writer.close()
        self._reader.close()


class End(Protocol):
    @property
    def descriptors(self) -> Sequence[int]: ...

    def due(self) -> float:
        """The `time.monotonic()` at which `receive` has something to do even if nothing arrives."""


def wait(ends: Sequence[End], timeout: float | None) -> None:
    """Sleep until one of several listeners and connections may have news. It can return early."""
    seconds = min(end.due() for end in ends) - time.monotonic()
    seconds = min(seconds, 3600 if timeout is None else timeout, 3600)
    if seconds > 0:
        poller = select.poll()
        for end in ends:
            for descriptor in end.descriptors:
                poller.register(descriptor, select.POLLIN)
        poller.poll(seconds * 1000)
