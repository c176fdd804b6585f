"""The default transport: a ROUTER socket that listens, and a DEALER for each connection."""

import contextlib
import ipaddress
import socket as net
import uuid
from collections.abc import Sequence
from typing import Any

import zmq
from zmq.utils import z85

from baton.request.errors import SetupError
from baton.wire.codec import Frame
from baton.wire.sockets import Peer, Socket
from baton.wire.transport import Transport

# Plain integers: arithmetic on pyzmq's enums costs more than the calls that take them.
_EVENTS, _POLLIN, _NOBLOCK, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_send = zmq.backend.Socket.send

_OPTIONS: dict[int, Any] = {
    zmq.SNDHWM: 0,  # no high-water marks, so nothing is dropped or blocks: credits bound the queues
    zmq.RCVHWM: 0,
    zmq.LINGER: 1000,
    zmq.HEARTBEAT_IVL: 2000,  # ends a connection whose other end is stopped or cut off
    zmq.HEARTBEAT_TIMEOUT: 10_000,
    zmq.RECONNECT_IVL: 10,
    zmq.RECONNECT_IVL_MAX: 80,
}


class ZmqTransport(Transport):
    def _bind(self, address: str) -> Socket:
        endpoint, local = _resolve(address)
        if not local and not self._key:
            raise SetupError(f"listening on {address} needs a cluster key; set BATON_CLUSTER_KEY on every host")
        return _Router(endpoint, self._options(endpoint, listening=True))

    def _dial(self, address: str) -> Socket:
        endpoint, _ = _resolve(address)
        return _Dealer(endpoint, self._options(endpoint, listening=False))

    def _options(self, endpoint: str, listening: bool) -> dict[int, Any]:
        options: dict[int, Any] = {**_OPTIONS, zmq.IPV6: "[" in endpoint}
        # ZeroMQ hangs up on a larger frame before it allocates. Up to there, the sender is told the limit.
        options[zmq.MAXMSGSIZE] = 2 * self._max_message + 1024
        if self._key and self._encrypt and endpoint.startswith("tcp://"):
            server = z85.encode(self._secret("curve"))
            if listening:
                options |= {zmq.CURVE_SERVER: True, zmq.CURVE_SECRETKEY: server}
            else:
                public, secret = zmq.curve_keypair()
                options[zmq.CURVE_SERVERKEY] = zmq.curve_public(server)
                options |= {zmq.CURVE_PUBLICKEY: public, zmq.CURVE_SECRETKEY: secret}
        return options


def _resolve(address: str) -> tuple[str, bool]:
    """The address with a numeric host, which `bind` needs, and whether only this machine can reach it."""
    if address.startswith("ipc://"):
        return address, True
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if not address.startswith("tcp://") or not host or not port.isdecimal() or int(port) > 65535:
        raise SetupError(f"{address!r} is not an address like tcp://HOST:PORT or ipc://PATH")
    try:
        found = net.getaddrinfo(host.strip("[]"), None, type=net.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot find the host of {address}: {error}") from error
    ip = ipaddress.ip_address(min(found, key=lambda entry: entry[0] != net.AF_INET)[4][0])
    return f"tcp://{ip if ip.version == 4 else f'[{ip}]'}:{port}", ip.is_loopback


def _create(context: zmq.Context[Any], kind: int, options: dict[int, Any]) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = context.socket(kind)
    socket.copy_threshold = 512 << 10  # below this, a copy costs less than waking the thread that tracks buffers
    for option, value in options.items():
        socket.set(option, value)
    return socket


def _readable(socket: zmq.Socket[bytes]) -> bool:
    return bool(socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]


def _write(socket: zmq.Socket[bytes], frames: Sequence[Frame]) -> None:
    for frame in frames[:-1]:
        _send(socket, frame, _MORE, False)
    _send(socket, frames[-1], _NOBLOCK, False)


def _read(socket: zmq.Socket[bytes]) -> list[Frame]:
    frames: list[Frame] = []
    while True:
        frame = socket.recv(_NOBLOCK, False)
        frames.append(frame.buffer)
        if not frame.more:
            return frames


class _Router(Socket):
    def __init__(self, endpoint: str, options: dict[int, Any]) -> None:
        # A context of its own, because only ending a context waits for the last messages to leave.
        self._context = zmq.Context()
        self._socket = _create(self._context, zmq.ROUTER, {**options, zmq.ROUTER_MANDATORY: True})
        self._gone: set[Peer] = set()
        try:
            self._bind(endpoint)
        except SetupError:
            self.close()
            raise
        self.address = self._socket.get_string(zmq.LAST_ENDPOINT)
        self.descriptors = [self._socket.fileno()]

    def send(self, peer: Peer, frames: Sequence[Frame]) -> None:
        try:
            _write(self._socket, (peer, *frames))
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            self._gone.add(peer)

    def receive(self) -> tuple[Peer, list[Frame]] | None:
        if _readable(self._socket):
            return self._socket.recv(), _read(self._socket)
        return (self._gone.pop(), []) if self._gone else None

    def pending(self) -> bool:
        return _readable(self._socket) or bool(self._gone)

    def close(self) -> None:
        self._socket.close()
        self._context.term()

    def bind_again(self) -> None:
        self._bind(self.address)

    def _bind(self, endpoint: str) -> None:
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError as error:
            raise SetupError(f"cannot listen on {endpoint}: {zmq.strerror(error.errno or 0)}") from error


class _Dealer(Socket):
    def __init__(self, endpoint: str, options: dict[int, Any]) -> None:
        self._socket = _create(zmq.Context.instance(), zmq.DEALER, options)
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://{uuid.uuid4()}")
        self._heard = False
        try:
            self._socket.connect(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise SetupError(f"cannot connect to {endpoint}: {zmq.strerror(error.errno or 0)}") from error
        self.address = endpoint
        self.descriptors = [self._socket.fileno(), self._monitor.fileno()]

    def send(self, peer: Peer, frames: Sequence[Frame]) -> None:
        with contextlib.suppress(zmq.Again):  # a failed handshake has removed the pipe; the monitor tells of it
            _write(self._socket, frames)

    def receive(self) -> tuple[Peer, list[Frame]] | None:
        if not _readable(self._socket):
            if not _readable(self._monitor):
                return None
            if not _readable(self._socket):  # again, because a last message may have slipped in between
                self._heard = False
                return b"", []
        self._heard = True
        return b"", _read(self._socket)

    def pending(self) -> bool:
        return _readable(self._socket) or _readable(self._monitor)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        # Lingering without a live peer would deliver old messages to whoever listens there next.
        self._socket.close(None if self._heard else 0)
