"""Random weights in GGUF's block formats, which the gguf library can decode but mostly not encode."""

import gguf
import numpy as np

from baton.checkpoints.gguf.blocks import blocks_of

# Where a block has its float16 factors. Any value is valid for every other byte.
_HALVES = {"Q4_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def random_blocks(name, rows, columns, byte=None):
    """With `byte`, all but the factors have that value."""
    type = gguf.GGMLQuantizationType[name]
    width, size = gguf.GGML_QUANT_SIZES[type]
    rng = np.random.default_rng([type.value, rows, columns])
    data = rng.integers(0, 256, (rows, columns // width, size), np.uint8)
    if byte is not None:
        data[:] = byte
    if name == "MXFP4":
        data[..., 0] = rng.integers(118, 124, data.shape[:2])
    else:
        for at in _HALVES.get(name, (0,)):
            data[..., at : at + 2] = rng.uniform(-1e-3, 1e-3, (*data.shape[:2], 1)).astype(np.float16).view(np.uint8)
    return blocks_of(name, type, data.reshape(rows, -1))
