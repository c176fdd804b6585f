"""From a checkpoint's weights to the core's panels."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.backends.cpu import _core
from baton.checkpoints.weights import NATIVE_TYPES, Blocks, Quantized, Weight
from baton.request.errors import SetupError


def instruction_set() -> str:
    """The fastest that this processor runs, unless BATON_ISA names another."""
    available = _core.instruction_sets()
    chosen = os.environ.get("BATON_ISA") or available[0]
    if chosen not in available:
        raise SetupError(f"BATON_ISA is {chosen!r}, but this processor runs only: {', '.join(available)}")
    return chosen


def quantize_on(machine: _core.Machine, weights: NDArray[Any], bits: int) -> Quantized:
    rows, columns = weights.shape
    groups = np.arange(columns, dtype=np.int32) // _core.GROUP
    values = np.empty((rows, columns), np.uint8)
    scales, zeros = np.empty((2, rows, -(-columns // _core.GROUP)), np.float16)
    _core.quantize(machine, *_as_bytes(weights), bits, values, scales.view(np.uint16), zeros.view(np.uint16))
    return Quantized(bits, values, scales, zeros, groups)


def pack(machine: _core.Machine, parts: Sequence[Weight], bits: int | None, table: bool = False) -> list[_core.Panels]:
    """Float parts are quantized to `bits`, if given. Neighbours of one format become one run of panels.

    An output layer's input has large outliers, so a `table` meets finer activations: of 16 bits if its weights have 8,
    and with a scale for each group if they are Q6_K.
    """
    if bits:
        parts = [quantize_on(machine, part, bits) if isinstance(part, np.ndarray) else part for part in parts]
    return [_pack_run(machine, run, table) for run in _runs(parts)]


def _runs(parts: Sequence[Weight]) -> Iterator[Sequence[Any]]:
    start = 0
    for end in range(1, len(parts) + 1):
        if end == len(parts) or not _alike(parts[start], parts[end]):
            yield parts[start:end]
            start = end


def _alike(a: Weight, b: Weight) -> bool:
    if isinstance(a, Blocks) and isinstance(b, Blocks):
        return (a.type, a.columns) == (b.type, b.columns)
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        return a.bits == b.bits and a.scales.shape[1] == b.scales.shape[1] and np.array_equal(a.groups, b.groups)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and (a.dtype, a.shape[1]) == (b.dtype, b.shape[1])


def _pack_run(machine: _core.Machine, run: Sequence[Any], table: bool) -> _core.Panels:
    if isinstance(first := run[0], Blocks):
        type, read = (first.type, Blocks.read) if first.type in NATIVE_TYPES else ("Q8_0", _widen)
        return _core.pack_blocks(machine, _core.Format[type], _stack([*map(read, run)]), first.columns, table)
    if not isinstance(run[0], Quantized):
        return _core.pack_floats(machine, *_as_bytes(_stack(run)))
    return _core.pack_quantized(
        machine,
        run[0].bits,
        _stack([part.values for part in run]),
        _stack([part.scales for part in run]).astype(np.float16, copy=False).view(np.uint16),
        _stack([part.zeros for part in run]).astype(np.float16, copy=False).view(np.uint16),
        np.ascontiguousarray(run[0].groups, np.int32),
        table,
    )


def _widen(weight: Blocks) -> NDArray[np.uint8]:
    from baton.checkpoints.gguf.blocks import to_q8_0  # only GGUF files pay for importing their library

    return to_q8_0(weight)


def _stack(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.ascontiguousarray(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))


def _as_bytes(weights: NDArray[Any]) -> tuple[_core.Format, NDArray[np.uint8]]:
    if weights.dtype.name not in ("bfloat16", "float16", "float32"):
        raise SetupError(f"weights of type {weights.dtype.name} are not supported; use bfloat16, float16 or float32")
    return _core.Format[weights.dtype.name], np.require(weights, requirements=["C", "A"]).view(np.uint8)
