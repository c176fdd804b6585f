"""What both ends of a connection say, whatever carries it.

A connection opens with `Hello` and `Welcome`, and ends with `Goodbye` or a dead socket. In between, a message
is a list of items. Receivers send `Credit` for the bytes that they have read, so a sender knows its backlog
wherever the bytes are waiting.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct, msgpack

from baton.wire.codec import Codec, Frame
from baton.wire.errors import WireError
from baton.wire.sockets import Peer, Socket

VERSION = 1
_CONTROL = b"\xc1"  # starts a control message: msgpack never uses this byte


class Hello(Struct, array_like=True, tag=True):
    version: int
    token: bytes
    credit_step: int  # send credit each time that this many bytes have been read


class Welcome(Struct, array_like=True, tag=True):
    credit_step: int


class Credit(Struct, array_like=True, tag=True):
    size: int


class Goodbye(Struct, array_like=True, tag=True):
    reason: str


Control = Hello | Welcome | Credit | Goodbye
_control_decoder: msgpack.Decoder[Control] = msgpack.Decoder(Control)


@dataclass(frozen=True)
class Terms:
    codec: Codec[Sequence[Any]]
    token: bytes  # proves knowledge of the cluster key
    max_backlog: int
    max_message: int

    @property
    def credit_step(self) -> int:
        return min(self.max_backlog // 16, 1 << 20)


class Session:
    """One end's account of one connection."""

    def __init__(self, socket: Socket, peer: Peer, terms: Terms) -> None:
        self._socket, self._peer, self._terms = socket, peer, terms
        self._owed = self._credit_step = 0
        self.backlog = 0

    def send(self, items: Sequence[object]) -> None:
        frames = self._terms.codec.encode(items)
        self.backlog += self._checked_size(frames)
        self._socket.send(self._peer, frames)

    def tell(self, control: Control) -> None:
        self._socket.send(self._peer, [_CONTROL + msgpack.encode(control)])

    def control(self, frames: list[Frame]) -> Control | None:
        """The control message that the frames hold, if they hold one."""
        if frames[0][:1] != _CONTROL:
            return None
        try:
            control = _control_decoder.decode(frames[0][1:])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise WireError(f"cannot decode the message: {error}") from error
        if isinstance(control, Credit):
            self.backlog -= control.size
        elif isinstance(control, Hello | Welcome):
            self._credit_step = control.credit_step
        return control

    def items(self, frames: list[Frame]) -> Sequence[Any]:
        self._owed += self._checked_size(frames)
        if self._owed >= self._credit_step:
            self.tell(Credit(self._owed))
            self._owed = 0
        return self._terms.codec.decode(frames)

    def _checked_size(self, frames: list[Frame]) -> int:
        size = sum(map(len, frames))
        if size > self._terms.max_message:
            raise WireError(f"a message of {size} bytes is over the limit of {self._terms.max_message}")
        return size
