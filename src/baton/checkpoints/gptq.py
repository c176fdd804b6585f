"""GPTQ: presents each layer's qweight, qzeros, scales and g_idx as one `Quantized` weight.

qweight is [inputs / n, outputs] and qzeros is [groups, outputs / n], where an int32 holds n = 32 / bits
values, lowest bits first. scales is [groups, outputs], and g_idx gives each input's group.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton.checkpoints.json_files import parse
from baton.checkpoints.stored import Stored
from baton.checkpoints.weights import Quantized
from baton.request.errors import SetupError

_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # the first convention stores each zero point less one


class _GptqSettings(Struct):
    bits: int
    group_size: int = -1
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False


def present_gptq(model: str, quantization: Mapping[str, Any], tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    method = str(quantization.get("quant_method", "gptq")).lower()
    packing = str(quantization.get("packing_format"))
    if method != "gptq" and (method, packing) != ("auto-round", "auto_round:auto_gptq"):
        raise SetupError(f"{model} has the unsupported quantization {method!r}; Baton reads GPTQ, MXFP4 and GGUF")
    settings = parse(quantization, _GptqSettings, f"the quantization config of {model}")
    layout = "marlin" if settings.is_marlin_format else settings.checkpoint_format or settings.format or "gptq"
    if layout not in _ZERO_OFFSETS:
        raise SetupError(f"{model} has the unsupported GPTQ format {layout!r}; known: {', '.join(_ZERO_OFFSETS)}")
    if settings.bits not in (4, 8):
        raise SetupError(f"{model} has {settings.bits}-bit GPTQ weights; 4 and 8 bits are supported")
    presented = dict(tensors)
    for layer in (name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")):
        parts = {part: presented.pop(f"{layer}.{part}") for part in _PARTS if f"{layer}.{part}" in tensors}
        presented[f"{layer}.weight"] = _layer(f"{model}: {layer}", parts, settings, _ZERO_OFFSETS[layout])
    return presented


def _layer(name: str, parts: dict[str, Stored], settings: _GptqSettings, zero_offset: int) -> Stored:
    for part in _PARTS if settings.desc_act else _PARTS[:3]:
        if part not in parts:
            raise SetupError(f"{name}.{part} is missing")
    for part, stored in parts.items():
        if len(stored.shape) != (1 if part == "g_idx" else 2) or 0 in stored.shape:
            raise SetupError(f"{name}.{part} has the impossible shape {list(stored.shape)}")
        if stored.format not in (("float16", "bfloat16", "float32") if part == "scales" else ("int32",)):
            raise SetupError(f"{name}.{part} has the unexpected type {stored.format}")
    groups, outputs = parts["scales"].shape
    # Quantizers may give single layers other bits than the config's, so the shapes decide.
    bits = {outputs * each / 32: each for each in (4, 8)}.get(parts["qzeros"].shape[1])
    if bits is None or parts["qzeros"].shape[0] != groups or parts["qweight"].shape[1] != outputs:
        shapes = ", ".join(f"{part} {list(stored.shape)}" for part, stored in parts.items())
        raise SetupError(f"{name} is neither 4-bit nor 8-bit GPTQ: {shapes}")
    inputs = parts["qweight"].shape[0] * 32 // bits
    fits = settings.group_size > 0 and -(-inputs // settings.group_size) == groups
    group_size = settings.group_size if fits else -(-inputs // groups)
    return Stored(
        shape=(outputs, inputs),
        format=f"gptq {bits} {group_size} {zero_offset}",
        raw=lambda: [array for stored in parts.values() for array in stored.raw()],
        decode=partial(_decode, name, bits, group_size, zero_offset),
        outputs_first=True,
        files=tuple(file for stored in parts.values() for file in stored.files),
    )


def _decode(
    name: str,
    bits: int,
    group_size: int,
    zero_offset: int,
    qweight: NDArray[np.int32],
    qzeros: NDArray[np.int32],
    scales: NDArray[Any],
    g_idx: NDArray[np.int32] | None = None,
) -> Quantized:
    values = _unpack(qweight.T, bits)
    inputs = values.shape[1]
    groups = np.arange(inputs) // group_size if g_idx is None else g_idx
    if groups.shape != (inputs,) or groups.min() < 0 or groups.max() >= len(scales):
        raise SetupError(f"{name}.g_idx must give each of {inputs} inputs one of {len(scales)} groups")
    # Writers subtract the ones from a whole word, where a zero point of 0 borrows from its neighbour.
    ones = np.uint32(0xFFFFFFFF // (2**bits - 1) * zero_offset)
    zeros = _unpack(qzeros.view(np.uint32) + ones, bits)
    return Quantized(
        bits, values, scales.T.astype(np.float16, "C"), zeros.T.astype(np.float16, "C"), groups.astype(np.int32)
    )


def _unpack(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    values = np.empty((len(packed), 2 * packed.shape[1]), np.uint8)
    np.bitwise_and(packed, 15, out=values[:, 0::2])
    np.right_shift(packed, 4, out=values[:, 1::2])
    return values
