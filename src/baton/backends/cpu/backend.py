"""`Backend` over the C++ core."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.backends.base import KVCache, Quantize
from baton.backends.cpu import _core
from baton.backends.cpu.executor import CpuExecutor
from baton.backends.cpu.packing import instruction_set, pack
from baton.backends.host import usable_memory, usable_threads
from baton.backends.ops import KVShape, Matrix, Network, Vector
from baton.checkpoints.weights import Weight
from baton.request.errors import SetupError

_BITS = {"none": None, "int8": 8, "int4": 4}


class CpuCache:
    def __init__(self, shape: KVShape, pages: int) -> None:
        self.core = _core.KVCache(shape.layers, shape.heads, shape.head_size, pages)
        self._row_halves = shape.token_bytes // 2

    def read(self, slots: NDArray[np.int32]) -> NDArray[np.uint16]:
        rows = np.empty((len(slots), self._row_halves), np.uint16)
        self.core.read(slots, rows)
        return rows

    def write(self, slots: NDArray[np.int32], rows: NDArray[np.uint16]) -> None:
        self.core.write(slots, np.require(rows, requirements=["C", "A"]))


class CpuBackend:
    step_tokens = 256

    def __init__(self, quantize: Quantize = "none", threads: int | None = None) -> None:
        if quantize not in _BITS:
            raise SetupError(f"quantize is {quantize!r}; it must be one of: {', '.join(_BITS)}")
        threads = usable_threads() if threads is None else threads
        if not 1 <= threads <= 1024:
            raise SetupError(f"threads is {threads}; it must be from 1 to 1024")
        isa = instruction_set()
        self.identity = f"cpu {isa} kernels-{_core.KERNEL_VERSION} {quantize}"
        self.description = f"cpu, {isa}, {threads} thread{'s' * (threads > 1)}"
        self._machine = _core.Machine(isa, threads)
        self._bits = _BITS[quantize]

    def matrix(self, parts: Sequence[Weight], bias: NDArray[Any] | None = None) -> Matrix:
        return Matrix(_core.Matrix(pack(self._machine, parts, self._bits), None if bias is None else _floats(bias)))

    def table(self, weight: Weight, exact: bool = False) -> Matrix:
        return Matrix(_core.Matrix(pack(self._machine, [weight], 8 if self._bits and not exact else None), None))

    def vector(self, values: NDArray[Any]) -> Vector:
        return Vector(_floats(values))

    def kv_bytes_available(self) -> int:
        return usable_memory() // 2

    def kv_cache(self, shape: KVShape, pages: int) -> CpuCache:
        try:
            return CpuCache(shape, pages)
        except (MemoryError, TypeError, ValueError) as error:
            raise SetupError(f"cannot make a KV cache of {pages} pages: {error}") from error

    def executor(self, network: Network, cache: KVCache, tokens: int) -> CpuExecutor:
        assert isinstance(cache, CpuCache)
        return CpuExecutor(_core.Program(self._machine, cache.core), network, tokens)


def _floats(values: NDArray[Any]) -> NDArray[np.float32]:
    return np.array(values, np.float32)
