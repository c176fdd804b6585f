"""A GGUF file's tensor, and the steps that undo what llama.cpp's converter did to it. No step reads before its time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from baton.checkpoints.gguf.blocks import blocks_of, is_readable, to_floats
from baton.checkpoints.gguf.header import TensorEntry
from baton.checkpoints.gguf.narrow import NARROW_TYPES, as_q8_0
from baton.checkpoints.stored import BFLOAT16, Stored, map_array
from baton.checkpoints.weights import NATIVE_TYPES, Blocks
from baton.request.errors import SetupError

_FLOATS = {"BF16": BFLOAT16, "F16": np.dtype(np.float16), "F32": np.dtype(np.float32)}

_Values = NDArray[Any] | Blocks


@dataclass(frozen=True)
class GgufTensor:
    label: str  # for errors
    entry: TensorEntry
    shape: tuple[int, ...]  # after the steps
    steps: tuple[Callable[[_Values], _Values], ...] = ()

    @classmethod
    def of(cls, name: str, entry: TensorEntry) -> "GgufTensor":
        label, kind = f"{entry.path}: {name}", entry.type
        if kind not in (*_FLOATS, *NATIVE_TYPES, *NARROW_TYPES) and not is_readable(Type[kind]):
            raise SetupError(f"{label} has the unsupported quantization {kind}")
        return cls(label, entry, entry.shape)

    def split(self, *counts: int) -> list["GgufTensor"]:
        """Cuts the first axis into runs of these lengths. It comes before any other step."""
        assert not self.steps
        if sum(counts) != self.shape[0] or (len(self.shape) == 1 and self.entry.type not in _FLOATS):
            raise self._misfit(f"{sum(counts)} rows")
        pieces, offset, row_bytes = [], self.entry.offset, self.entry.size // self.shape[0]
        for count in counts:
            entry = replace(self.entry, shape=(count, *self.shape[1:]), offset=offset, size=count * row_bytes)
            pieces.append(replace(self, entry=entry, shape=entry.shape))
            offset += entry.size
        return pieces

    def reordered(self, order: Callable[[NDArray[np.intp]], NDArray[np.intp]], multiple: int = 1) -> "GgufTensor":
        """`order` rearranges the numbers of the rows, of which there must be a `multiple`. Blocks stay as they are."""
        if self.shape[0] % multiple or len(self.shape) > 2:
            raise self._misfit(f"a multiple of {multiple} rows")
        return replace(self, steps=(*self.steps, lambda values: values[order(np.arange(self.shape[0])).ravel()]))

    def changed(self, change: Callable[[NDArray[np.float32]], NDArray[Any]], *shape: int) -> "GgufTensor":
        """`change` gets the values in float32, so it is for small tensors. `shape` is its result's, if that is new."""

        def step(values: _Values) -> _Values:
            floats = to_floats(values) if isinstance(values, Blocks) else values.astype(np.float32)
            return change(floats.reshape(self.shape)).astype(np.float32)

        return replace(self, shape=shape or self.shape, steps=(*self.steps, step))

    def stored(self) -> Stored:
        entry = self.entry
        blocks = "" if entry.type in _FLOATS else entry.type
        return Stored(self.shape, f"gguf {entry.type}", self._raw, self._decode, True, (entry.path,), blocks)

    def _raw(self) -> list[NDArray[Any]]:
        entry = self.entry
        return [map_array(entry.path, entry.offset, np.dtype(np.uint8), (entry.size,)).reshape(*entry.shape[:-1], -1)]

    def _decode(self, data: NDArray[np.uint8]) -> _Values:
        kind = self.entry.type
        values: _Values
        if kind in _FLOATS:
            values = data.view(_FLOATS[kind])
        elif data.ndim < 2:
            raise SetupError(f"{self.label} is no matrix, so it cannot be {kind}")
        else:
            values = as_q8_0(kind, data) if kind in NARROW_TYPES else blocks_of(self.label, Type[kind], data)
        for step in self.steps:
            values = step(values)
        return values

    def _misfit(self, expected: str) -> SetupError:
        return SetupError(f"{self.label} has shape {list(self.shape)}; the file's metadata implies {expected}")
