"""A tensor that has been found but not yet read."""

import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from baton.checkpoints.weights import Weight
from baton.request.errors import SetupError

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = (BFLOAT16, np.dtype(np.float16), np.dtype(np.float32))


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    format: str  # for the content hash and for errors
    raw: Callable[[], list[NDArray[Any]]]  # as the file has it
    decode: Callable[..., Weight] = np.asarray  # takes the raw arrays
    outputs_first: bool = False  # the format fixes the axes' order, whatever the architecture's habit
    files: tuple[Path, ...] = ()  # that `raw` reads; none for an array in memory
    block_type: str = ""  # such as "Q4_K", if it decodes to `Blocks`

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Stored":
        return cls(array.shape, array.dtype.name, lambda: [array])

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(array.nbytes for array in self.raw())


def map_array(path: Path, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """A view of a file that reads nothing until it is used. Dropping the array gives its pages back."""
    count, lead = math.prod(shape), offset % mmap.ALLOCATIONGRANULARITY
    if count == 0:
        return np.empty(shape, dtype)
    try:
        with path.open("rb") as file:
            size = lead + count * dtype.itemsize
            pages = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED, mmap.PROT_READ, offset=offset - lead)
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    return np.frombuffer(pages, dtype, count, lead).reshape(shape)
