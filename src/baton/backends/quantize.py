"""Quantizes float weights in groups of 32 columns, for any backend."""

from functools import cache
from typing import Any

from numpy.typing import NDArray

from baton.backends.cpu import _core
from baton.backends.cpu.packing import instruction_set, quantize_on
from baton.backends.host import usable_threads
from baton.checkpoints.weights import Blocks, Quantized, Weight


def quantize(weights: NDArray[Any], bits: int) -> Quantized:
    """8 bits are symmetric. 4 bits have a searched scale and a fractional zero point."""
    return quantize_on(_machine(), weights, bits)


def plain(weight: Weight, bits: int | None) -> NDArray[Any] | Quantized:
    """For a backend without block formats: widens those, and quantizes floats to `bits`, if given."""
    if isinstance(weight, Blocks):
        from baton.checkpoints.gguf.blocks import to_quantized  # only GGUF files pay for importing their library

        return to_quantized(weight)
    return quantize(weight, bits) if bits and not isinstance(weight, Quantized) else weight


@cache
def _machine() -> _core.Machine:
    return _core.Machine(instruction_set(), usable_threads())
