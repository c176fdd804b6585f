"""`Transport`: ordered, lossless connections that are bounded in bytes, over whichever sockets a subclass makes."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib import import_module
from types import GenericAlias
from typing import Any, Literal

from baton.request.errors import SetupError
from baton.wire.codec import Codec
from baton.wire.connection import AsyncConnection, Connection
from baton.wire.errors import PeerLost
from baton.wire.listener import Listener
from baton.wire.session import Terms
from baton.wire.sockets import Socket

TransportName = Literal["zmq", "queue"]
_CLASSES = {"zmq": ("baton.wire.zeromq", "ZmqTransport"), "queue": ("baton.wire.queues", "QueueTransport")}


def create_transport(name: TransportName = "zmq", **options: Any) -> "Transport":
    """The one place where a name becomes a class. `options` are those of `Transport`."""
    if name not in _CLASSES:
        raise SetupError(f"unknown transport {name!r}; choose from {', '.join(_CLASSES)}")
    module, cls = _CLASSES[name]
    transport: Transport = getattr(import_module(module), cls)(**options)
    return transport


class Transport(ABC):
    """Makes ends. An end's `receives` is the msgspec type of the items that it accepts.

    `key` is a secret that both ends must share; with `encrypt` it also hides traffic over TCP. A sender may be
    `max_backlog` bytes, plus one message, ahead of its receiver. A message has at most `max_message` bytes.
    """

    def __init__(
        self, key: str | None = None, encrypt: bool = True, max_backlog: int = 64 << 20, max_message: int = 4 << 30
    ) -> None:
        self._key, self._encrypt = key, encrypt
        self._max_backlog, self._max_message = max_backlog, max_message

    def listen(self, address: str, receives: Any) -> Listener[Any]:
        """At `ipc://PATH` or `tcp://HOST:PORT`. Port 0 takes a free one: see `Listener.address`."""
        terms = self._terms(receives)
        return Listener(self._bind(address), terms)

    def connect(self, address: str, receives: Any, timeout: float | None = 10) -> Connection[Any]:
        """Returns at once, and can send at once. It is lost if no listener has answered within `timeout`."""
        terms = self._terms(receives)
        return Connection(self._dial(address), terms, timeout)

    async def open(
        self,
        address: str,
        receives: Any,
        on_items: Callable[[list[Any]], None],
        on_lost: Callable[[PeerLost], None],
        timeout: float | None = 10,
    ) -> AsyncConnection[Any]:
        """Waits for a listener to answer, or raises `PeerLost`. `on_lost` is called once, after the last items."""
        connection = AsyncConnection(self.connect(address, receives, timeout), on_items, on_lost)
        await connection.established(timeout)
        return connection

    @abstractmethod
    def _bind(self, address: str) -> Socket:
        """Raises `SetupError` if the address cannot be used."""

    @abstractmethod
    def _dial(self, address: str) -> Socket:
        """Keeps trying in the background until something listens."""

    def _secret(self, purpose: str) -> bytes:
        return _derive(self._key, purpose) if self._key else b""

    def _terms(self, receives: Any) -> Terms:
        return Terms(_codec(receives), self._secret("hello"), self._max_backlog, self._max_message)


@lru_cache(maxsize=64)
def _codec(receives: Any) -> Codec[Sequence[Any]]:
    return Codec(GenericAlias(list, (receives,)))


@lru_cache(maxsize=64)
def _derive(key: str, purpose: str) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", key.encode(errors="surrogateescape"), f"baton {purpose}".encode(), 20_000)
