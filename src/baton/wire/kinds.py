"""The types that msgpack lacks. Each `Kind` turns a value into simpler ones and back."""

import datetime
import decimal
import enum
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import msgspec

from baton.wire.errors import WireError


class Boxed:
    """Any value, as a field of a typed message. Unlike a field typed `Any`, it keeps tuples, sets and structs."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Boxed({self.value!r})"


class Kind(NamedTuple):
    name: str
    dump: Callable[[Any], object]
    load: Callable[[Any], object]


_BY_CLASS: dict[type, Kind] = {}
_BY_NAME: dict[str, Kind] = {}
# A library's kinds are registered when its first value appears, so that nobody imports it needlessly.
_PLUGINS = {
    "numpy": "baton.wire.arrays",
    "torch": "baton.wire.tensors",
    "tensordict": "baton.wire.tensordicts",
    "baton_guides": "baton.guides.guide",
}


def register(cls: type, dump: Callable[[Any], object], load: Callable[[Any], object], name: str | None = None) -> None:
    """Teach the codec `cls` and its subclasses. Both ends must register it under one `name`.

    `dump` returns anything that can be encoded, and `load` gets that back.
    """
    kind = Kind(name or _full_name(cls), dump, load)
    _BY_CLASS[cls] = _BY_NAME[kind.name] = kind


def kind_of(cls: type) -> Kind | None:
    if cls in _BY_CLASS:
        return _BY_CLASS[cls]
    for base in cls.__mro__:
        _load_plugin(base.__module__)
        # A subclass of a builtin (a named tuple, say) would come back as something else.
        if base in _BY_CLASS and base.__module__ != "builtins":
            return _BY_CLASS[base]
    return None


def kind_named(name: str) -> Kind:
    if name not in _BY_NAME:
        _load_plugin(name)
    if name not in _BY_NAME:
        raise WireError(f"the message holds a {name!r:.100}, which this process has not registered")
    return _BY_NAME[name]


def _load_plugin(dotted_name: str) -> None:
    if plugin := _PLUGINS.get(dotted_name.partition(".")[0]):
        import_module(plugin)


def _full_name(cls: type) -> str:
    # multiprocessing's children know the main module by another name.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


_KNOWN: dict[str, type] = {}


def _remember(cls: type) -> str:
    name = _full_name(cls)
    _KNOWN[name] = cls
    return name


def _subclasses(base: type) -> Iterator[type]:
    children: list[type] = base.__subclasses__()
    for cls in children:
        yield cls
        yield from _subclasses(cls)


def _find(base: type, name: str) -> Any:
    """Only among the classes that exist here: a message never causes an import of its choice."""
    if name not in _KNOWN:
        _KNOWN.update((name, cls) for cls in _subclasses(base) if _full_name(cls) == name)
    if not issubclass(_KNOWN.get(name, object), base):
        raise WireError(f"the message holds a {name!r:.100}, which this process has not imported")
    return _KNOWN[name]


def _dump_int(value: int) -> bytes:
    return value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True)


def _register_standard_kinds() -> None:
    register(Boxed, lambda box: box.value, Boxed, "boxed")
    register(int, _dump_int, lambda data: int.from_bytes(data, "big", signed=True), "int")
    register(complex, lambda z: [z.real, z.imag], lambda parts: complex(*parts), "complex")
    register(bytearray, bytes, lambda data: bytearray(memoryview(data)), "bytearray")
    register(OrderedDict, dict, OrderedDict, "ordered")
    for collection in (tuple, set, frozenset):
        register(collection, list, collection, collection.__name__)
    for cls in (datetime.datetime, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID):
        register(cls, msgspec.to_builtins, partial(msgspec.convert, type=cls), cls.__name__)
    register(
        msgspec.Struct,
        lambda struct: [_remember(type(struct)), msgspec.structs.asdict(struct)],
        lambda state: _find(msgspec.Struct, state[0])(**state[1]),
        "struct",
    )
    register(
        enum.Enum,
        lambda member: [_remember(type(member)), member.value],
        lambda state: _find(enum.Enum, state[0])(state[1]),
        "enum",
    )


_register_standard_kinds()
