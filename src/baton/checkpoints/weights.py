"""A weight matrix as a checkpoint holds it, before a backend lays it out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = slice | NDArray[np.intp]

# The CPU backend runs these as they are stored. It widens any other type to Q8_0.
NATIVE_TYPES = ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4")


@dataclass(frozen=True)
class Quantized:
    """weight[r, c] = scales[r, g] * (values[r, c] - zeros[r, g]), where g = groups[c]."""

    bits: int  # 4 or 8
    values: NDArray[np.uint8]  # [outputs, inputs], one value a byte
    scales: NDArray[np.float16]  # [outputs, groups]
    zeros: NDArray[np.float16]  # [outputs, groups]
    groups: NDArray[np.int32]  # [inputs], in any order

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, rows: Rows) -> "Quantized":
        return replace(self, values=self.values[rows], scales=self.scales[rows], zeros=self.zeros[rows])


@dataclass(frozen=True)
class Blocks:
    """Rows in one of GGUF's block formats. Choosing or reordering rows reads nothing."""

    type: str  # as GGUF names it, such as "Q4_K"
    columns: int
    rows: NDArray[np.intp]
    fetch: Callable[[NDArray[np.intp]], NDArray[np.uint8]]  # the bytes of those stored rows, [rows, bytes]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), self.columns

    def __getitem__(self, rows: Rows) -> "Blocks":
        return replace(self, rows=self.rows[rows])

    def read(self) -> NDArray[np.uint8]:
        return self.fetch(self.rows)


# An array is [outputs, inputs] in bfloat16, float16 or float32. `weight[rows]` works on every kind.
Weight = NDArray[Any] | Quantized | Blocks
