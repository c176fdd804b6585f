"""Quantizes float weights in groups of 32 columns, for any backend."""

from functools import cache
from typing import Any

from numpy.typing import NDArray

from baton.backends.cpu import _core
from baton.backends.cpu.packing import instruction_set, quantize_on
from baton.backends.host import usable_threads
from baton.checkpoints.weights import Quantized


def quantize(weights: NDArray[Any], bits: int) -> Quantized:
    """8 bits are symmetric. 4 bits have a searched scale and a fractional zero point."""
    return quantize_on(_machine(), weights, bits)


@cache
def _machine() -> _core.Machine:
    return _core.Machine(instruction_set(), usable_threads())
