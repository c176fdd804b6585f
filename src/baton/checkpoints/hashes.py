"""Hashes of tensors. Those of large files are remembered on disk, so that a second start reads no weights."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from baton.checkpoints.files import cache_folder, write_atomically
from baton.checkpoints.stored import Stored
from baton.checkpoints.weights import NATIVE_TYPES

_VERSION = 1  # of what is hashed and remembered. It is part of an entry's name, so no release reads another's
_WORTH_REMEMBERING = 32 << 20
_MOST_ENTRIES = 1000
# A file's times move in steps, so one that changed within the last step could change again unseen.
_FINE_STEP_NS, _COARSE_STEP_NS = 20_000_000, 2_000_000_000


def content_hash(settings: Any, tensors: Mapping[str, Stored]) -> str:
    if any(stored.block_type not in ("", *NATIVE_TYPES) for stored in tensors.values()):
        from importlib.metadata import version

        settings = [settings, version("gguf")]  # it widens these tensors, so it decides their values
    named = sorted(tensors.items())
    table = json.dumps([settings, [(name, stored.format, stored.shape) for name, stored in named]], sort_keys=True)
    return _hash(table, table, [stored for _, stored in named])


def are_equal(a: Stored, b: Stored) -> bool:
    """For a model's head and its embeddings."""
    return (a.format, a.shape) == (b.format, b.shape) and _hash("", "head", [a]) == _hash("", "embeddings", [b])


def _hash(table: str, label: str, tensors: list[Stored]) -> str:
    """`label` tells apart the sets of tensors that are hashed from the same files."""
    entry = _entry(label, tensors)
    if entry:
        with suppress(OSError, ValueError):
            digest, seal = entry.read_text().split()
            if seal == _seal(entry, digest):
                return digest
    running = xxhash.xxh3_128(table.encode())
    for stored in tensors:
        for array in stored.raw():
            running.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    digest = running.hexdigest()
    if entry and entry == _entry(label, tensors):
        with suppress(OSError):
            write_atomically(entry, f"{digest} {_seal(entry, digest)}\n".encode())
            for old in sorted(entry.parent.iterdir(), key=os.path.getmtime)[:-_MOST_ENTRIES]:
                old.unlink()
    return digest


def _entry(label: str, tensors: list[Stored]) -> Path | None:
    """Where the hash is remembered for the files as they are now, if it may be."""
    if any(not stored.files and stored.raw()[0].any() for stored in tensors):  # zeros follow from their shapes
        return None
    try:
        states = {str(path.resolve()): path.stat() for path in {path for stored in tensors for path in stored.files}}
    except OSError:
        return None
    if sum(state.st_size for state in states.values()) < _WORTH_REMEMBERING:
        return None
    for state in states.values():
        if time.time_ns() - state.st_ctime_ns < (_FINE_STEP_NS if state.st_ctime_ns % 10**9 else _COARSE_STEP_NS):
            return None
    stamps = {
        path: (state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for path, state in states.items()
    }
    key = json.dumps([label, stamps], sort_keys=True)
    return cache_folder() / "hashes" / f"{_VERSION}-{xxhash.xxh3_128_hexdigest(key.encode())}"


def _seal(entry: Path, digest: str) -> str:
    """Shows a damaged entry."""
    return xxhash.xxh3_64_hexdigest(f"{entry.name} {digest}".encode())
