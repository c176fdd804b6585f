"""A weight matrix as a checkpoint holds it, before a backend lays it out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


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


Weight = NDArray[Any] | Quantized  # an array is [outputs, inputs] in bfloat16, float16 or float32
