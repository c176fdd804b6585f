"""A value becomes frames: a msgpack header, then each large buffer as it lies in memory."""

import pickle
import struct
from collections.abc import Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Generic, TypeVar

from msgspec import msgpack

from baton.wire.errors import WireError
from baton.wire.kinds import kind_named, kind_of

T = TypeVar("T")
Frame = bytes | bytearray | memoryview

INLINE_BYTES = 256

# msgpack extension codes. What each holds:
_KIND = 1  # msgpack of [a kind's name, its state]
_INLINE = 2  # a small buffer
_FRAME = 3  # a `_REFERENCE` to a large buffer
_PICKLE = 4
_REFERENCE = struct.Struct("<IQ")  # frame index, size in bytes

_SCALARS = frozenset({type(None), bool, float, str, bytes})

# The frames of the message in hand. msgspec's hooks take no context, and this keeps threads apart.
_frames: ContextVar[list[Frame]] = ContextVar("frames")
_received: ContextVar[dict[int, Frame]] = ContextVar("received")


class _Opaque:
    """Hides a value from msgspec, which would flatten a tuple or a struct instead of calling the hook."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


def _shield(value: Any) -> object:
    cls = type(value)
    if cls in _SCALARS or (cls is int and -(2**63) <= value < 2**64):
        return value
    if cls is list:
        return [_shield(item) for item in value]
    if cls is dict:
        return {_shield(key): _shield(item) for key, item in value.items()}
    return _Opaque(value)


class Codec(Generic[T]):
    """Safe to share between threads.

    With a `schema` (a msgspec type, such as a union of tagged structs) msgspec does all the work and checks
    what arrives. Arrays, tensors and `Boxed` values can be fields. Without one, values describe themselves.
    """

    def __init__(self, schema: Any = Any, *, inline_bytes: int = INLINE_BYTES, allow_pickle: bool = False) -> None:
        self._typed = schema is not Any
        self._inline_bytes = inline_bytes
        self._allow_pickle = allow_pickle
        self._encoder = msgpack.Encoder(enc_hook=self._to_extension)
        self._decoder: msgpack.Decoder[T] = msgpack.Decoder(schema, ext_hook=self._from_extension)
        self._state_decoder = msgpack.Decoder(tuple[str, Any], ext_hook=self._from_extension)

    def encode(self, value: T) -> list[Frame]:
        """Later frames share memory with the value's arrays."""
        frames: list[Frame] = [b""]
        token = _frames.set(frames)
        try:
            frames[0] = self._encoder.encode(value if self._typed else _shield(value))
        except WireError:
            raise
        except Exception as error:
            raise WireError(f"cannot encode the value: {error}") from error
        finally:
            _frames.reset(token)
        return frames

    def decode(self, frames: Sequence[Frame]) -> T:
        """The value's large arrays share memory with the frames."""
        if not frames:
            raise WireError("the message is empty")
        unclaimed = dict(enumerate(frames))
        token = _received.set(unclaimed)
        try:
            value = self._decoder.decode(unclaimed.pop(0))
        except WireError:
            raise
        except Exception as error:  # damaged state can make a kind's `load` raise anything
            raise WireError(f"cannot decode the message: {error}") from error
        finally:
            _received.reset(token)
        if unclaimed and not self._typed:  # a schema skips the fields that a newer sender has added
            raise WireError("the message has frames that its header does not mention")
        return value

    def _to_extension(self, value: object) -> msgpack.Ext:
        if isinstance(value, _Opaque):
            value = value.value
        if isinstance(value, memoryview):
            return self._to_buffer(value)
        if kind := kind_of(type(value)):
            return msgpack.Ext(_KIND, self._encoder.encode([kind.name, _shield(kind.dump(value))]))
        if self._allow_pickle:
            return msgpack.Ext(_PICKLE, _pickled(value))
        raise WireError(f"cannot encode a {type(value).__qualname__}; see baton.wire.register")

    def _to_buffer(self, view: memoryview) -> msgpack.Ext:
        if view.nbytes < self._inline_bytes or not view.nbytes:
            return msgpack.Ext(_INLINE, view.tobytes())
        frames = _frames.get()
        frames.append(view.cast("B") if view.c_contiguous else view.tobytes())
        return msgpack.Ext(_FRAME, _REFERENCE.pack(len(frames) - 1, view.nbytes))

    def _from_extension(self, code: int, data: memoryview) -> object:
        if code == _KIND:
            name, state = self._state_decoder.decode(data)
            return kind_named(name).load(state)
        if code == _INLINE:
            return memoryview(bytearray(data))
        if code == _FRAME:
            return _referenced_frame(*_REFERENCE.unpack(data))
        if code != _PICKLE:
            raise WireError(f"the message holds unknown extension {code}")
        if not self._allow_pickle:
            raise WireError("the message holds a pickle, which this end does not allow")
        return pickle.loads(data)


def _referenced_frame(index: int, size: int) -> memoryview:
    if (frame := _received.get().pop(index, None)) is None:
        raise WireError(f"the message is truncated: frame {index} is missing")
    view = memoryview(frame)
    if view.nbytes != size:
        raise WireError(f"frame {index} has {view.nbytes} bytes, but the header says {size}")
    return view.cast("B")


def _pickled(value: object) -> bytes:
    try:
        import cloudpickle  # also handles lambdas and local classes
    except ImportError:
        return pickle.dumps(value)
    return bytes(cloudpickle.dumps(value))


@lru_cache(maxsize=16)
def _untyped(inline_bytes: int, allow_pickle: bool) -> Codec[Any]:
    return Codec(inline_bytes=inline_bytes, allow_pickle=allow_pickle)


def encode(value: object, *, inline_bytes: int = INLINE_BYTES, allow_pickle: bool = False) -> list[Frame]:
    """A header, then one frame, not copied, for each array of at least `inline_bytes`."""
    return _untyped(inline_bytes, allow_pickle).encode(value)


def decode(frames: Sequence[Frame], *, allow_pickle: bool = False) -> Any:
    """Raises `WireError` if the frames are damaged. Allow pickles only from a sender that may run code here."""
    return _untyped(INLINE_BYTES, allow_pickle).decode(frames)
