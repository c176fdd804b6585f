"""Partial and sparse updates: only what has changed, with a hash of each tensor that is to result."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from baton.rollouts.weights.upload import WeightsUpload, dtype_of, raw_bytes


class _SentTensor(NamedTuple):
    dtype: str
    bits: np.ndarray  # flat and unsigned, so that NaN equals itself and 0 differs from -0


class SentWeights:
    """A copy of the tensors last sent, on the CPU. If it is wrong, the hashes make the engines refuse the patch."""

    def __init__(self) -> None:
        self._copies: dict[str, _SentTensor] = {}

    def __bool__(self) -> bool:
        return bool(self._copies)

    def remember(self, tensors: Mapping[str, Any]) -> None:
        for name, tensor in tensors.items():
            self._copies[name] = _SentTensor(dtype_of(name, tensor), _bits(tensor).copy())

    def patch(self, tensors: Mapping[str, Any], metadata: dict[str, str]) -> WeightsUpload:
        """From the copy to `tensors`, which the copy then becomes. A tensor goes whole if that is smaller."""
        parts, dtypes, hashes = {}, {}, {}
        for name, tensor in tensors.items():
            dtype, bits, old = dtype_of(name, tensor), _bits(tensor), self._copies.get(name)
            hashes[f"hash:{name}"] = xxh3_128_hexdigest(bits.data)
            comparable = old is not None and (old.dtype, len(old.bits)) == (dtype, len(bits))
            index_type = np.dtype(np.uint32 if len(bits) < 2**32 else np.int64)
            changed = old.bits != bits if old and comparable else None
            count = len(bits) if changed is None else np.count_nonzero(changed)
            if not old or changed is None or count * (index_type.itemsize + bits.itemsize) >= bits.nbytes:
                parts[name], self._copies[name] = tensor, _SentTensor(dtype, bits.copy())
            elif count:
                indices = np.flatnonzero(changed)
                old.bits[indices] = parts[f"{name}:values"] = bits[indices]
                parts[f"{name}:indices"], dtypes[f"{name}:values"] = indices.astype(index_type), dtype
        return WeightsUpload(parts, metadata | hashes, dtypes)


def _bits(tensor: Any) -> np.ndarray:
    return raw_bytes(tensor).view(f"u{tensor.itemsize}")
