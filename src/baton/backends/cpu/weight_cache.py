"""Packed weights on disk, which later starts map instead of packing, and which engines then share.

An entry is one file: a prefix, an index, and from the next page on, the panels. It is checked in full before
it is used and is never changed in place, so whatever happens to the folder costs only time.
"""

import fcntl
import logging
import math
import mmap
import os
import shutil
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from baton.backends.cpu import _core
from baton.checkpoints.files import cache_folder
from baton.request.errors import SetupError

log = logging.getLogger(__name__)

SMALLEST_BYTES = 32 << 20  # less than this is packed in no time
_DEFAULT_GIGABYTES = 50
_SPARE_BYTES = 2 << 30  # of the disk, which the cache never takes
_LOCK_SECONDS = 60
_HUGE_PAGE = 2 << 20
_MAGIC = b"batonw01"  # with the format's version
_PREFIX = struct.Struct("<8sQQ")  # magic, the index's length, the index's checksum


class _Part(msgspec.Struct):
    format: str
    rows: int
    columns: int
    order: list[int]
    offset: int  # from the first panel of the file
    size: int
    checksum: int


class _Index(msgspec.Struct):
    model: str
    content_hash: str
    quantize: str
    recipe: str
    matrices: list[tuple[str, list[_Part]]]  # each with a description of what it was packed from


@dataclass(frozen=True)
class Entry:
    path: Path
    bytes: int
    model: str  # these three are empty if the file is damaged, or of another format
    content_hash: str
    quantize: str


@dataclass(frozen=True)
class Key:
    content_hash: str
    quantize: str
    recipe: str  # stands for the code that packs. An entry of another recipe is replaced.

    @property
    def path(self) -> Path:
        return folder() / f"{self.content_hash}-{self.quantize}.weights"


Packed = tuple[str, list[_core.Panels]]


def folder() -> Path:
    return cache_folder() / "weights"


def limit_bytes() -> int:
    text = os.environ.get("BATON_WEIGHT_CACHE_GB") or str(_DEFAULT_GIGABYTES)
    with suppress(ValueError):
        if 0 <= (limit := float(text) * 1e9) < math.inf:
            return int(limit)
    raise SetupError(f"BATON_WEIGHT_CACHE_GB is {text!r}; it must be a number of gigabytes, or 0 for no cache")


def entries() -> list[Entry]:
    """Those that were used longest ago come first. Removing one's file is safe at any time."""
    found = []
    with suppress(OSError):
        for path in folder().glob("*.weights"):
            with suppress(OSError), path.open("rb") as file:
                status, names = os.fstat(file.fileno()), ("", "", "")
                with suppress(ValueError):
                    index, _ = _read_index(file)
                    names = index.model, index.content_hash, index.quantize
                found.append((status.st_mtime_ns, Entry(path, status.st_size, *names)))
    return [entry for _, entry in sorted(found, key=lambda pair: pair[0])]


def load(machine: _core.Machine, key: Key) -> list[Packed] | None:
    """An entry's matrices, in the order in which they were stored."""
    try:
        with key.path.open("rb") as file:
            index, start = _read_index(file)
            if Key(index.content_hash, index.quantize, index.recipe) != key:
                return None
            pages = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED, mmap.PROT_READ)
        with suppress(OSError, AttributeError):  # not every system has huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        data = np.frombuffer(pages, np.uint8, offset=start)
        matrices = [(source, [_mapped(machine, part, data) for part in parts]) for source, parts in index.matrices]
        if _checksums(matrices) != [part.checksum for _, parts in index.matrices for part in parts]:
            raise ValueError("its weights are damaged")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError) as error:
        log.warning("ignoring %s: %s", key.path, error)
        with suppress(OSError):
            key.path.unlink()
        return None
    with suppress(OSError):
        os.utime(key.path)
    return matrices


def store(machine: _core.Machine, key: Key, model: str, matrices: Sequence[Packed]) -> list[Packed] | None:
    """Returns the same matrices, mapped from their entry, or None if they cannot or need not be kept."""
    size = sum(part.data.nbytes for _, parts in matrices for part in parts)
    if size < SMALLEST_BYTES:
        return None
    try:
        with _locked():
            if found := load(machine, key):  # another engine was quicker
                return found
            unfinished = folder() / "unfinished"  # one name, so a killed writer's file does not stay
            try:
                unfinished.unlink(missing_ok=True)
                key.path.unlink(missing_ok=True)
                _make_room(size)
                with unfinished.open("xb") as file:
                    _write(file, _pieces(key, model, matrices))
                unfinished.replace(key.path)  # not synced: what a power cut leaves fails its checksums
            finally:
                unfinished.unlink(missing_ok=True)
            return load(machine, key)
    except OSError as error:
        log.warning("the weights are not cached in %s, so the next start packs them again: %s", folder(), error)
        return None


def _read_index(file: BinaryIO) -> tuple[_Index, int]:
    """Also gives the place of the first panel."""
    magic, length, checksum = _PREFIX.unpack(file.read(_PREFIX.size).ljust(_PREFIX.size))
    if magic != _MAGIC or length > os.fstat(file.fileno()).st_size:
        raise ValueError("it is not in this version's format")
    encoded = file.read(length)
    if xxhash.xxh3_64_intdigest(encoded) != checksum:
        raise ValueError("its index is damaged")
    return msgspec.msgpack.decode(encoded, type=_Index), _round_up(_PREFIX.size + length, 4096)


def _mapped(machine: _core.Machine, part: _Part, data: NDArray[np.uint8]) -> _core.Panels:
    mine = data[part.offset : part.offset + part.size]
    return _core.Panels(machine, _core.Format[part.format], part.rows, part.columns, part.order, mine)


def _checksums(matrices: Sequence[Packed]) -> list[int]:
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(xxhash.xxh3_64_intdigest, [part.data.data for _, parts in matrices for part in parts]))


def _pieces(key: Key, model: str, matrices: Sequence[Packed]) -> Iterator[bytes | memoryview]:
    index, checksums, offset = _Index(model, key.content_hash, key.quantize, key.recipe, []), _checksums(matrices), 0
    remaining = iter(checksums)
    for source, parts in matrices:
        index.matrices.append((source, listed := []))
        for part in parts:
            size = part.data.nbytes
            listed.append(_Part(part.format.name, part.rows, part.columns, part.order, offset, size, next(remaining)))
            offset += _round_up(size, 64)
    encoded = msgspec.msgpack.encode(index)
    head = _PREFIX.pack(_MAGIC, len(encoded), xxhash.xxh3_64_intdigest(encoded)) + encoded
    yield head + bytes(-len(head) % 4096)
    for _, parts in matrices:
        for part in parts:
            yield part.data.data
            yield bytes(-part.data.nbytes % 64)


def _write(file: BinaryIO, pieces: Iterable[bytes | memoryview]) -> None:
    """In whole huge pages, which lets Linux keep the file on huge pages where its file system can."""
    page, used = memoryview(bytearray(_HUGE_PAGE)), 0
    for whole in pieces:
        piece = memoryview(whole)
        while count := min(len(piece), _HUGE_PAGE - used):
            page[used : used + count], piece = piece[:count], piece[count:]
            used = (used + count) % _HUGE_PAGE
            if not used:
                file.write(page)
    file.write(page[:used])


def _make_room(size: int) -> None:
    others = entries()
    taken = sum(entry.bytes for entry in others)
    if size > (limit := limit_bytes()):
        raise OSError(f"they take {size / 1e9:.2f} GB, and BATON_WEIGHT_CACHE_GB is {limit / 1e9:g}")
    if size > shutil.disk_usage(folder()).free + taken - _SPARE_BYTES:
        raise OSError(f"they take {size / 1e9:.2f} GB, and the disk is nearly full")
    # The disk is asked each time: a removed entry gives nothing back while an engine has it mapped.
    while taken + size > limit or size > shutil.disk_usage(folder()).free - _SPARE_BYTES:
        if not others:
            raise OSError("the disk is nearly full")
        oldest = others.pop(0)
        oldest.path.unlink(missing_ok=True)
        taken -= oldest.bytes


@contextmanager
def _locked() -> Iterator[None]:
    """One writer at a time, so that engines which start together write one copy."""
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder() / "lock").open("ab") as file:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise TimeoutError("another process has been writing there for a minute")
            time.sleep(0.02)
        yield


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
