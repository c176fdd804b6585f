"""How values cross processes: a codec, and transports that carry what it encodes."""

from baton.wire.codec import Codec, decode, encode
from baton.wire.connection import AsyncConnection, Connection
from baton.wire.errors import PeerLost, WireError
from baton.wire.kinds import Boxed, register
from baton.wire.listener import Listener, Lost, Peer
from baton.wire.sockets import wait
from baton.wire.transport import Transport, TransportName, create_transport

__all__ = [
    "AsyncConnection",
    "Boxed",
    "Codec",
    "Connection",
    "Listener",
    "Lost",
    "Peer",
    "PeerLost",
    "Transport",
    "TransportName",
    "WireError",
    "create_transport",
    "decode",
    "encode",
    "register",
    "wait",
]
