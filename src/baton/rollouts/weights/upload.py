"""A safetensors file, made as it is sent. The safetensors library would build a second copy of the model in memory."""

import json
import struct
from collections.abc import AsyncIterator, Mapping
from typing import Any

import numpy as np

from baton.request.errors import InvalidRequest
from baton.rollouts.messages import Bytes
from baton.wire import encode

_DTYPES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int64": "I64",
    "int32": "I32",
    "uint32": "U32",
    "uint8": "U8",
    "bool": "BOOL",
}
_CHUNK_BYTES = 1 << 20


def dtype_of(name: str, tensor: Any) -> str:
    """In safetensors' spelling. Raises `InvalidRequest` for anything that cannot be sent."""
    dtype = str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")
    if dtype not in _DTYPES or not hasattr(tensor, "nbytes"):
        raise InvalidRequest(f"weight {name!r} is {dtype}; send float32, float16 or bfloat16 tensors", "weights")
    if hasattr(tensor, "full_tensor") or getattr(tensor, "is_meta", False):
        raise InvalidRequest(f"weight {name!r} is sharded or offloaded; gather the whole state_dict first", "weights")
    return _DTYPES[dtype]


def raw_bytes(tensor: Any) -> Bytes:
    """A contiguous array or tensor on the CPU is not copied."""
    if isinstance(tensor, np.ndarray):
        return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)
    _, *buffers = encode(tensor.detach(), inline_bytes=0)
    return np.frombuffer(buffers[0] if buffers else b"", np.uint8)


class WeightsUpload:
    def __init__(
        self, tensors: Mapping[str, Any], metadata: dict[str, str] | None = None, dtypes: Mapping[str, str] = {}
    ) -> None:
        """`dtypes` overrides those of tensors that only hold the bits of another type."""
        self._tensors = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # so that each is aligned
        entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
        at = 0
        for name, tensor in self._tensors:
            dtype = dtypes.get(name) or dtype_of(name, tensor)
            entries[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [at, at + tensor.nbytes]}
            at += tensor.nbytes
        text = json.dumps(entries).encode()
        text += b" " * (-len(text) % 8)
        self._header = struct.pack("<Q", len(text)) + text
        self.size: int = len(self._header) + at

    async def chunks(self) -> AsyncIterator[bytes | memoryview]:
        yield self._header
        for _, tensor in self._tensors:
            data = raw_bytes(tensor).data
            for at in range(0, len(data), _CHUNK_BYTES):
                yield data[at : at + _CHUNK_BYTES]
