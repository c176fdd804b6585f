"""A GGUF file's metadata and tensor list. `gguf.GGUFReader` makes an array of every string, which takes seconds."""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from baton.checkpoints.json_files import parse
from baton.request.errors import SetupError

T = TypeVar("T")

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]  # slowest axis first
    type: GGMLQuantizationType
    offset: int  # from `Header.data_start`
    size: int


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Entry]
    data_start: int

    def section(self, prefix: str, schema: type[T]) -> T:
        """The keys under `prefix`, with underscores for their remaining dots."""
        values = {
            key.removeprefix(f"{prefix}.").replace(".", "_"): value
            for key, value in self.metadata.items()
            if key.startswith(f"{prefix}.")
        }
        return parse(values, schema, f"the {prefix}.* keys of {self.path}")


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header = _Cursor(data).header(path)
    except (OSError, ValueError, OverflowError, RecursionError, struct.error) as error:
        raise SetupError(f"{path} is truncated, corrupt or not a GGUF file: {error}") from None
    if header.metadata.get("split.count", 1) not in (0, 1):
        raise SetupError(f"{path} is one part of a split GGUF file; join the parts with llama-gguf-split --merge")
    return header


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = 0

    def header(self, path: Path) -> Header:
        magic, version, tensor_count, key_count = self._unpack("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it does not start as little-endian GGUF version 2 or 3 does")
        metadata = {self._string(): self._value(*self._unpack("I")) for _ in range(key_count)}
        tensors = dict(self._tensor() for _ in range(tensor_count))
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0:
            raise ValueError(f"its alignment is {alignment!r}")
        start = self._at + -self._at % alignment
        for name, entry in tensors.items():
            if start + entry.offset + entry.size > len(self._data):
                raise ValueError(f"the tensor {name!r} lies beyond its end")
        return Header(path, metadata, tensors, start)

    def _tensor(self) -> tuple[str, Entry]:
        name, (axes,) = self._string(), self._unpack("I")
        *sizes, code, offset = self._unpack(f"{axes}QIQ")
        if code not in GGML_QUANT_SIZES:
            raise ValueError(f"the tensor {name!r} has the unknown type {code}")
        block_values, block_bytes = GGML_QUANT_SIZES[code]
        if not sizes or 0 in sizes or sizes[0] % block_values:
            raise ValueError(f"the tensor {name!r} has the impossible shape {sizes}")
        size = math.prod(sizes) // block_values * block_bytes
        return name, Entry(tuple(reversed(sizes)), GGMLQuantizationType(code), offset, size)

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY:
            kind, count = self._unpack("IQ")
            if kind in _SCALARS:
                return list(self._unpack(f"{count}{_SCALARS[kind]}"))
            return [self._value(kind) for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"a value has the unknown type {kind}")
        return self._unpack(_SCALARS[kind])[0]

    def _string(self) -> str:
        start = self._at + _LENGTH.size
        self._at = start + _LENGTH.unpack_from(self._data, self._at)[0]
        if self._at > len(self._data):
            raise ValueError("a string lies beyond its end")
        return self._data[start : self._at].decode(errors="replace")

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values
