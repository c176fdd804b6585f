"""Q1_0 and Q2_0, which the gguf package cannot decode. Q8_0 holds their values exactly.

A block is a float16 scale and then 16 bytes of codes, lowest bits first.
"""

import numpy as np
from numpy.typing import NDArray

from baton.checkpoints.weights import Blocks

NARROW_TYPES = {"Q1_0": (-1, 1), "Q2_0": (-1, 0, 1, 2)}  # what each code multiplies the scale by
_BLOCK_BYTES, _GROUP = 18, 32


def as_q8_0(kind: str, data: NDArray[np.uint8]) -> Blocks:
    """`data` is [..., bytes a row], and is not touched before the result is read."""
    levels = np.array(NARROW_TYPES[kind], np.int8).view(np.uint8)
    bits = len(levels).bit_length() - 1
    by_byte = levels[np.arange(256)[:, None] >> np.arange(0, 8, bits) & len(levels) - 1]
    stored = data.reshape(-1, data.shape[-1] // _BLOCK_BYTES, _BLOCK_BYTES)
    groups = 16 * 8 // bits // _GROUP  # in a block

    def fetch(rows: NDArray[np.intp]) -> NDArray[np.uint8]:
        blocks = stored[rows]
        wide = np.empty((*blocks.shape[:2], groups, 2 + _GROUP), np.uint8)
        wide[..., :2] = blocks[..., None, :2]
        wide[..., 2:] = by_byte[blocks[..., 2:]].reshape(*wide.shape[:3], _GROUP)
        return wide.reshape(len(rows), -1)

    return Blocks("Q8_0", stored.shape[1] * groups * _GROUP, np.arange(len(stored)), fetch)
