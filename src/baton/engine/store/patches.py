"""Partial and sparse updates: a safetensors file that holds only what has changed. docs/routing.md has the format."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from baton.checkpoints.safetensors_file import list_tensors
from baton.checkpoints.stored import Stored
from baton.request.commands import TensorLayout
from baton.request.errors import Conflict, InvalidRequest

FORMAT_KEY, FORMAT_VERSION = "baton_update", "1"

# `Stored.format` is numpy's name for these, and safetensors' own for all others.
_DTYPE_NAMES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "int32": "I32", "uint8": "U8"}
_INDEX_DTYPES = {"U32": "<u4", "I32": "<i4", "I64": "<i8"}
_FLOATS = ("BF16", "F16", "F32")
_BUFFERS = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$")  # old files have them, and neither models nor trainers do


def read_metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "numpy") as file:
            return dict(file.metadata() or {})
    except (SafetensorError, OSError) as error:
        raise InvalidRequest(f"the upload is not a whole safetensors file: {error}") from None


def layouts(tensors: Mapping[str, Stored]) -> dict[str, TensorLayout]:
    """Empty unless all lie as a trainer has them, which those of GGUF and GPTQ do not."""
    if any(stored.decode is not np.asarray or stored.outputs_first for stored in tensors.values()):
        return {}
    return {
        name: TensorLayout(_dtype(stored), stored.shape)
        for name, stored in tensors.items()
        if not _BUFFERS.search(name)
    }


def apply_patch(patch: Path, base: Mapping[str, Stored], base_version: int, result: Path) -> None:
    """Write all the tensors to `result`, with one in memory at a time.

    `Conflict` says that the patch is for other weights, so that sending all of them would work.
    """
    metadata, changes = read_metadata(patch), list_tensors(patch)
    if metadata[FORMAT_KEY] != FORMAT_VERSION:
        raise InvalidRequest(f"the patch has format {metadata[FORMAT_KEY][:20]!r}, and this release reads only '1'")
    if (meant := metadata.get("base_version", str(base_version))) != str(base_version):
        raise Conflict(f"the patch is for weight version {meant[:20]}, and the engine has {base_version}")
    if not layouts(base):
        raise Conflict("the served weights are stored quantized, so they cannot be patched: send all tensors")
    hashes = {key.removeprefix("hash:"): value for key, value in metadata.items() if key.startswith("hash:")}
    _check_changes(changes, hashes, base)
    tensors = {name: changes.get(name, base[name]) for name in layouts(base)}
    # Wider types come first, so that every tensor is aligned. The header needs each one's size before any is read.
    sizes = {name: _size(stored) for name, stored in tensors.items()}
    order = sorted(tensors, key=lambda name: -(sizes[name] // max(1, math.prod(tensors[name].shape))))
    with result.open("wb") as file:
        file.write(_header({name: tensors[name] for name in order}, sizes))
        for name in order:
            data = _bytes(tensors[name])
            if f"{name}:indices" in changes:
                data = _patched(name, data, base[name], changes[f"{name}:indices"], changes[f"{name}:values"])
            if name in hashes and xxhash.xxh3_128_hexdigest(data.data) != hashes[name].lower():
                raise Conflict(f"the result's {name} has another hash than the patch gives: it is for other weights")
            file.write(data.data)


def _check_changes(changes: Mapping[str, Stored], hashes: Mapping[str, str], base: Mapping[str, Stored]) -> None:
    for name in hashes.keys() - base.keys():
        raise InvalidRequest(f"the patch has a hash for {name[:200]}, which the model does not have")
    for key, change in changes.items():
        name = key.removesuffix(":indices") if key.endswith(":indices") else key.removesuffix(":values")
        if name not in base:
            raise InvalidRequest(f"the patch has the tensor {name[:200]}, which the model does not have")
        if key == name:
            if change.shape != base[name].shape:
                raise InvalidRequest(f"{name} has shape {list(change.shape)}; the model's is {list(base[name].shape)}")
            if _dtype(change) not in (*_FLOATS, _dtype(base[name])):
                raise InvalidRequest(f"{name} is {_dtype(change)}; send BF16, F16 or F32")
            continue
        indices, values = changes.get(f"{name}:indices"), changes.get(f"{name}:values")
        if not (indices and values and name in hashes) or name in changes:
            raise InvalidRequest(f"a sparse {name} needs {name}:indices, {name}:values and hash:{name}, and no {name}")
        if _dtype(indices) not in _INDEX_DTYPES or len(indices.shape) != 1 or values.shape != indices.shape:
            raise InvalidRequest(f"{name}:indices must be a vector of U32, I32 or I64, as long as {name}:values")
        if _dtype(values) != _dtype(base[name]) or _dtype(values) not in _FLOATS:
            raise Conflict(f"{name}:values is {_dtype(values)}, and the served tensor {_dtype(base[name])}")


def _patched(name: str, data: NDArray[np.uint8], base: Stored, indices: Stored, values: Stored) -> NDArray[np.uint8]:
    places, count = _bytes(indices).view(_INDEX_DTYPES[_dtype(indices)]), math.prod(base.shape)
    if len(places) and (places[0] < 0 or places[-1] >= count or (places[1:] <= places[:-1]).any()):
        raise InvalidRequest(f"{name}:indices must ascend strictly, from 0 to below {count}")
    bits, data = "<u4" if _dtype(base) == "F32" else "<u2", data.copy()
    data.view(bits)[places] = _bytes(values).view(bits)
    return data


def _header(tensors: Mapping[str, Stored], sizes: Mapping[str, int]) -> bytes:
    entries: dict[str, Any] = {}
    at = 0
    for name, stored in tensors.items():
        entries[name] = {"dtype": _dtype(stored), "shape": stored.shape, "data_offsets": [at, at + sizes[name]]}
        at += sizes[name]
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _dtype(stored: Stored) -> str:
    return _DTYPE_NAMES.get(stored.format, stored.format)


def _size(stored: Stored) -> int:
    width = {"BF16": 2, "F16": 2, "F32": 4}.get(_dtype(stored))
    return width * math.prod(stored.shape) if width else _bytes(stored).nbytes


def _bytes(stored: Stored) -> NDArray[np.uint8]:
    return stored.raw()[0].reshape(-1).view(np.uint8)
