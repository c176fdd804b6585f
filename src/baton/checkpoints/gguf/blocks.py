"""GGUF's block formats: presents a tensor as `Blocks`, and widens it where a backend has no kernel for its type."""

import math
from collections.abc import Iterable

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from baton.checkpoints.weights import NATIVE_TYPES, Blocks, Quantized
from baton.request.errors import SetupError

_GROUP = 32  # a block of Q8_0 or Q4_0 is a float16 scale and then this many values
_ROWS_AT_ONCE = 256


def is_readable(type: Type) -> bool:
    """Whether this is a block format that Baton can run or widen."""
    columns, size = gguf.GGML_QUANT_SIZES[type]
    try:
        gguf.dequantize(np.zeros((1, size), np.uint8), type)
    except NotImplementedError:
        return False
    return columns % _GROUP == 0


def widened_types(types: Iterable[Type]) -> list[str]:
    """The names of those that the CPU backend widens to Q8_0."""
    return sorted({type.name for type in types if gguf.GGML_QUANT_SIZES[type][0] > 1} - {*NATIVE_TYPES})


def blocks_of(name: str, type: Type, data: NDArray[np.uint8]) -> Blocks:
    """`data` is [..., bytes a row], and is not touched. Stacked matrices come as one, each after the other."""
    columns, size = gguf.GGML_QUANT_SIZES[type]
    if type.name not in NATIVE_TYPES and not is_readable(type):
        raise SetupError(f"{name} has the unsupported quantization {type.name}")
    if data.ndim < 2:
        raise SetupError(f"{name} is no matrix, so it cannot be {type.name}")
    if data.shape[-1] % size:
        raise SetupError(f"{name} is {type.name}, but its rows are not whole blocks of {columns} weights")
    data = data.reshape(math.prod(data.shape[:-1]), data.shape[-1])
    return Blocks(type.name, data.shape[1] // size * columns, np.arange(len(data)), lambda rows: data[rows])


def mxfp4_blocks(values: NDArray[np.uint8], scales: NDArray[np.uint8]) -> Blocks:
    """From MXFP4 as safetensors files hold it: values [..., groups, 16] and scales [..., groups].

    There a byte has two neighbouring columns, where GGUF's has columns j and j + 16.
    """
    if scales.ndim < 2 or values.shape != (*scales.shape, _GROUP // 2):
        raise SetupError(f"MXFP4 values of shape {list(values.shape)} do not match scales of {list(scales.shape)}")
    groups = scales.shape[-1]
    values, scales = values.reshape(-1, groups, _GROUP // 2), scales.reshape(-1, groups)

    def fetch(rows: NDArray[np.intp]) -> NDArray[np.uint8]:
        first, second = np.split(values[rows], 2, axis=-1)
        blocks = np.empty((len(rows), groups, 1 + _GROUP // 2), np.uint8)
        blocks[..., 0] = scales[rows]
        blocks[..., 1::2] = first & 15 | second << 4
        blocks[..., 2::2] = first >> 4 | second & 240
        return blocks.reshape(len(rows), -1)

    return Blocks("MXFP4", groups * _GROUP, np.arange(len(scales)), fetch)


def to_floats(weight: Blocks) -> NDArray[np.float32]:
    return np.asarray(gguf.dequantize(weight.read(), Type[weight.type]), np.float32)


def to_q8_0(weight: Blocks) -> NDArray[np.uint8]:
    if weight.type == "Q8_0":
        return weight.read()
    converted = np.empty(gguf.quant_shape_to_byte_shape(weight.shape, Type.Q8_0), np.uint8)
    for start in range(0, len(converted), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        converted[some] = gguf.quantize(to_floats(weight[some]), Type.Q8_0)
    return converted


def to_quantized(weight: Blocks) -> Quantized:
    """Q4_0 and Q8_0 keep their values, and every other type becomes Q8_0."""
    bits, rows = (4, weight.read()) if weight.type == "Q4_0" else (8, to_q8_0(weight))
    blocks = rows.reshape(len(rows), -1, 2 + _GROUP * bits // 8)
    scales, packed = blocks[..., :2].view(np.float16)[..., 0].copy(), blocks[..., 2:]
    values = np.empty((*scales.shape, _GROUP), np.uint8)
    if bits == 8:
        np.bitwise_xor(packed, 128, out=values)  # from signed
    else:
        np.bitwise_and(packed, 15, out=values[..., : _GROUP // 2])
        np.right_shift(packed, 4, out=values[..., _GROUP // 2 :])
    groups = np.arange(scales.shape[1], dtype=np.int32).repeat(_GROUP)
    return Quantized(bits, values.reshape(len(rows), -1), scales, np.full_like(scales, 2 ** (bits - 1)), groups)
