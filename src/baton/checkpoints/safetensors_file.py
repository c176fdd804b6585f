"""The tensors of one safetensors file."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from baton.checkpoints.stored import BFLOAT16, Stored, map_array
from baton.request.errors import SetupError

_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "I32": np.dtype(np.int32),
    "U8": np.dtype(np.uint8),
}


def list_tensors(path: Path) -> dict[str, Stored]:
    """The library checks the file. It would copy each tensor, so they are mapped here instead."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{path} is truncated or corrupt: {error}") from None
    header.pop("__metadata__", None)
    return {name: _stored(path, start, entry) for name, entry in header.items()}


def _stored(path: Path, start: int, entry: dict[str, Any]) -> Stored:
    """A tensor of another type stays bytes: it is an error only if the model asks for it."""
    begin, end = entry["data_offsets"]
    shape, dtype = tuple(entry["shape"]), _DTYPES.get(entry["dtype"])

    def raw() -> list[NDArray[Any]]:
        data = map_array(path, start + begin, np.dtype(np.uint8), (end - begin,))
        return [data if dtype is None else data.view(dtype).reshape(shape)]

    return Stored(shape, entry["dtype"] if dtype is None else dtype.name, raw, files=(path,))
