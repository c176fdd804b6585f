"""A transport from the standard library alone, for one machine: a queue each way for each connection.

Each queue is built as `multiprocessing.Queue` is, from a feeder thread and a `multiprocessing` connection.
That class itself will not do: it unpickles, and a process killed while it holds the shared lock, or
half-way through a message, blocks all the others for good.
"""

import contextlib
import itertools
import os
import queue
import socket as net
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

from msgspec import DecodeError, msgpack

from baton.request.errors import SetupError
from baton.wire.codec import Frame
from baton.wire.sockets import Bell, Peer, Socket
from baton.wire.transport import Transport

_LINGER_SECONDS = 1.0


class QueueTransport(Transport):
    def _bind(self, address: str) -> Socket:
        return _Server(address, 2 * self._max_message)

    def _dial(self, address: str) -> Socket:
        return _Client(address, 2 * self._max_message)


def _path(address: str) -> str:
    if not address.startswith("ipc://"):
        raise SetupError(f"the queue transport stays on one machine, so it cannot use {address}; use zmq")
    return address.removeprefix("ipc://")


def _start(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _write(pipe: Pipe, frames: Sequence[Frame]) -> bool:
    """No frames mean that the queue has ended."""
    if frames:
        for data in (msgpack.encode([len(frame) for frame in frames]), *frames):
            pipe.send_bytes(data)
    return bool(frames)


class _Queues(Socket):
    """On the pipe, a message is the list of its frames' sizes, then each frame."""

    def __init__(self, address: str, max_bytes: int) -> None:
        self._path, self._max_bytes = _path(address), max_bytes
        self._bell = Bell()
        self._inbox: deque[tuple[Peer, list[Frame]]] = deque()
        self._outboxes: dict[Peer, queue.SimpleQueue[Sequence[Frame]]] = {}
        self._feeders: dict[Peer, threading.Thread] = {}
        self._closed = False
        self.address = address
        self.descriptors = [self._bell.descriptor]

    def send(self, peer: Peer, frames: Sequence[Frame]) -> None:
        if outbox := self._outboxes.get(peer):
            outbox.put(frames)

    def receive(self) -> tuple[Peer, list[Frame]] | None:
        return self._inbox.popleft() if self.pending() else None

    def pending(self) -> bool:
        if not self._inbox:
            self._bell.clear()
        return bool(self._inbox)

    def close(self) -> None:
        self._closed = True
        for peer in list(self._outboxes):
            self.send(peer, ())
        self._bell.close()

    def _feed(self, peer: Peer, stream: net.socket) -> None:
        with stream, Pipe(os.dup(stream.fileno())) as pipe:
            outbox = self._outboxes[peer]
            reader = _start(self._collect, peer, pipe)
            with contextlib.suppress(OSError):
                while _write(pipe, outbox.get()):
                    pass
                stream.shutdown(net.SHUT_RDWR)
            reader.join()
        del self._outboxes[peer]
        self._feeders.pop(peer, None)

    def _collect(self, peer: Peer, pipe: Pipe) -> None:
        with contextlib.suppress(EOFError, OSError, DecodeError, _Malformed):
            while True:
                self._deliver(peer, self._read(pipe))
        self._deliver(peer, [])
        self.send(peer, ())

    def _read(self, pipe: Pipe) -> list[Frame]:
        sizes = msgpack.decode(pipe.recv_bytes(self._max_bytes), type=list[int])
        if not sizes or min(sizes) < 0 or sum(sizes) > self._max_bytes:
            raise _Malformed
        return [bytearray(pipe.recv_bytes(size)) for size in sizes]

    def _deliver(self, peer: Peer, frames: list[Frame]) -> None:
        self._inbox.append((peer, frames))
        self._bell.ring()


class _Malformed(Exception):
    pass


class _Server(_Queues):
    def __init__(self, address: str, max_bytes: int) -> None:
        super().__init__(address, max_bytes)
        self._numbers = itertools.count()
        try:
            self._open_door()
        except SetupError:
            super().close()
            raise

    def bind_again(self) -> None:
        door, doorman = self._door, self._doorman
        self._open_door()
        _shut(door, doorman)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        _shut(self._door, self._doorman)
        super().close()
        deadline = time.monotonic() + _LINGER_SECONDS
        for feeder in list(self._feeders.values()):
            feeder.join(max(0.0, deadline - time.monotonic()))

    def _open_door(self) -> None:
        door = net.socket(net.AF_UNIX)
        try:
            if Path(self._path).is_socket():  # left by a worker that was killed
                Path(self._path).unlink()
            door.bind(self._path)
        except OSError as error:
            door.close()
            raise SetupError(f"cannot listen on {self.address}: {error.strerror or error}") from error
        door.listen(net.SOMAXCONN)
        self._door, self._doorman = door, _start(self._accept, door)

    def _accept(self, door: net.socket) -> None:
        with contextlib.suppress(OSError):
            for number in self._numbers:
                stream, _ = door.accept()
                peer = b"%d" % number
                self._outboxes[peer] = queue.SimpleQueue()
                self._feeders[peer] = feeder = threading.Thread(target=self._feed, args=(peer, stream), daemon=True)
                feeder.start()


def _shut(door: net.socket, doorman: threading.Thread) -> None:
    with contextlib.suppress(OSError):
        door.shutdown(net.SHUT_RDWR)  # ends `accept`
    doorman.join(_LINGER_SECONDS)
    door.close()


class _Client(_Queues):
    def __init__(self, address: str, max_bytes: int) -> None:
        super().__init__(address, max_bytes)
        self._outboxes[b""] = queue.SimpleQueue()
        _start(self._connect)

    def _connect(self) -> None:
        while not self._closed:
            stream = net.socket(net.AF_UNIX)
            try:
                stream.connect(self._path)
            except OSError:
                stream.close()
                time.sleep(0.02)
            else:
                self._feed(b"", stream)
                return
