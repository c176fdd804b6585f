"""A GGUF file's metadata and tensor list. `gguf.GGUFReader` makes an array of every string, which takes seconds."""

import math
import mmap
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from gguf import GGML_QUANT_SIZES

from baton.checkpoints.json_files import parse
from baton.checkpoints.names import parts_of
from baton.request.errors import SetupError

T = TypeVar("T")

# Gemma's header, the largest in use, has 16 MB and half a million merges.
MAX_HEADER_BYTES = 128 << 20
MAX_COUNT = 4 << 20

_FIRST_READ = 1 << 18
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
# By code: the name, and a block's weights and bytes. The gguf package does not know Q2_0 yet.
_TYPES = {42: ("Q2_0", 64, 18)} | {kind.value: (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorEntry:
    shape: tuple[int, ...]  # slowest axis first
    type: str  # such as "Q4_K"
    path: Path
    offset: int
    size: int


@dataclass(frozen=True)
class Header:
    path: Path  # of the first part
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]  # of all parts

    def section(self, prefix: str, schema: type[T]) -> T:
        """The keys under `prefix`, with underscores for their remaining dots."""
        values = {
            key.removeprefix(f"{prefix}.").replace(".", "_"): value
            for key, value in self.metadata.items()
            if key.startswith(f"{prefix}.")
        }
        return parse(values, schema, f"the {prefix}.* keys of {self.path}")


def read_header(path: Path) -> Header:
    return join_parts([_read_part(path.with_name(name)) for name in parts_of(path.name)])


def read_header_in_steps(path: Path, read_start: Callable[[int], bytes]) -> Header:
    """For a file that is elsewhere, of which `read_start(n)` gives the first n bytes. `path` only names it."""
    size = _FIRST_READ
    while True:
        data = read_start(size)
        try:
            return _Cursor(data).header(path)
        except _DAMAGE as error:
            if not isinstance(error, struct.error) or len(data) < size or size >= MAX_HEADER_BYTES:
                raise _damaged(path, error) from None
        size *= 8


def join_parts(parts: Sequence[Header]) -> Header:
    first = parts[0]
    for number, part in enumerate(parts):
        count = part.metadata.get("split.count") or 1
        if count != len(parts) and len(parts) == 1:
            names = "NAME-00001-of-0000N.gguf and so on"
            raise SetupError(f"{part.path} is one of {count} parts of a model, which must be named {names}")
        if count != len(parts) or part.metadata.get("split.no", 0) != number:
            raise SetupError(f"{part.path} is named as part {number + 1} of {len(parts)}, but says that it is not")
    tensors = {name: entry for part in parts for name, entry in part.tensors.items()}
    total = first.metadata.get("split.tensors.count", len(tensors)) if len(parts) > 1 else len(tensors)
    if not total == len(tensors) == sum(len(part.tensors) for part in parts):
        raise SetupError(f"the parts of {first.path} are not of one model: they have {len(tensors)} tensors of {total}")
    return replace(first, tensors=tensors)


def _read_part(path: Path) -> Header:
    try:
        size = path.stat().st_size
        with (
            path.open("rb") as file,
            mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data,
        ):
            header = _Cursor(data).header(path)
            for name, entry in header.tensors.items():
                if entry.offset + entry.size > size:
                    raise ValueError(f"the tensor {name!r} lies beyond its end")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except _DAMAGE as error:
        raise _damaged(path, error) from None
    return header


_DAMAGE = (ValueError, OverflowError, RecursionError, struct.error)


def _damaged(path: Path, error: Exception) -> SetupError:
    reason = "its header goes on beyond its end" if isinstance(error, struct.error) else error
    return SetupError(f"{path} is truncated, corrupt or not a GGUF file: {reason}")


class _Cursor:
    """Raises `struct.error` if the data ends too soon, and `ValueError` if more of it would not help."""

    def __init__(self, data: mmap.mmap | bytes) -> None:
        self._data = data
        self._end = min(len(data), MAX_HEADER_BYTES)
        self._at = 0

    def header(self, path: Path) -> Header:
        if self._data[:4] != b"GGUF":
            if self._data[:23] == b"version https://git-lfs":
                raise ValueError("it is a Git LFS pointer, which `git lfs pull` replaces with the file")
            raise ValueError('it does not start with "GGUF"; for a safetensors model, name its folder')
        _, version, tensor_count, key_count = self._unpack("4sIQQ")
        if version not in (2, 3):
            raise ValueError("it is not little-endian GGUF of version 2 or 3")
        metadata = {self._strings(1)[0]: self._value(*self._unpack("I")) for _ in range(_counted(key_count))}
        tensors = dict(self._tensor(path) for _ in range(_counted(tensor_count)))
        if len(tensors) != tensor_count:
            raise ValueError("two tensors have one name")
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0:
            raise ValueError(f"its alignment is {alignment!r:.20}")
        start = self._at + -self._at % alignment
        placed = {name: replace(entry, offset=start + entry.offset) for name, entry in tensors.items()}
        return Header(path, metadata, placed)

    def _tensor(self, path: Path) -> tuple[str, TensorEntry]:
        (name,), (axes,) = self._strings(1), self._unpack("I")
        if not 1 <= axes <= 4:
            raise ValueError(f"the tensor {name!r:.80} has {axes} axes")
        *sizes, code, offset = self._unpack(f"{axes}QIQ")
        if code not in _TYPES:
            raise ValueError(f"the tensor {name!r:.80} has the unknown type {code}, which may be newer than Baton")
        kind, block_values, block_bytes = _TYPES[code]
        if 0 in sizes or sizes[0] % block_values:
            raise ValueError(f"the tensor {name!r:.80} has the impossible shape {sizes}")
        size = math.prod(sizes) // block_values * block_bytes
        return name, TensorEntry(tuple(reversed(sizes)), kind, path, offset, size)

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        kind, count = self._unpack("IQ")
        return self._values(kind, _counted(count))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            return [self._value(kind) for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"a value has the unknown type {kind}")
        return list(self._unpack(f"{count}{_SCALARS[kind]}"))

    def _strings(self, count: int) -> list[str]:
        """Most of a header's time is spent here."""
        data, at, end, length_at, strings = self._data, self._at, self._end, _LENGTH.unpack_from, []
        for _ in range(count):
            start = at + 8
            at = start + length_at(data, at)[0]
            if at > end:
                raise struct.error
            strings.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        start = self._at
        self._at += struct.calcsize(f"<{layout}")
        if self._at > self._end:
            raise struct.error
        return struct.unpack_from(f"<{layout}", self._data, start)


def _counted(count: int) -> int:
    if count > MAX_COUNT:
        raise ValueError(f"it announces a list of {count} items, and the limit is {MAX_COUNT}")
    return count
