"""`Backend` over the C++ core."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.backends.base import Cache, Quantize
from baton.backends.cpu import _core
from baton.backends.cpu.cache import CpuCache
from baton.backends.cpu.executor import CpuExecutor
from baton.backends.cpu.packing import instruction_set, pack
from baton.backends.host import usable_memory, usable_threads
from baton.backends.layer_cache import CacheShape
from baton.backends.network import Network
from baton.backends.ops import Matrix
from baton.checkpoints import footprint
from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.weights import Weight
from baton.request.errors import SetupError

_BITS = {"none": None, "int8": 8, "int4": 4}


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
        self._quantize = quantize
        self._bits = _BITS[quantize]

    def matrix(self, parts: Sequence[Weight], bias: NDArray[Any] | None = None) -> Matrix:
        return _core.Matrix(pack(self._machine, parts, self._bits), None if bias is None else _floats(bias))

    def table(self, weight: Weight, exact: bool = False) -> Matrix:
        return _core.Matrix(pack(self._machine, [weight], 8 if self._bits and not exact else None), None)

    def require_room(self, checkpoint: Checkpoint) -> None:
        footprint.require_memory(checkpoint, self._quantize, usable_memory())

    def describe_weights(self, checkpoint: Checkpoint) -> str:
        return footprint.describe_weights(checkpoint, self._quantize)

    def kv_bytes_available(self) -> int:
        return usable_memory() // 2

    def cache(self, shape: CacheShape, pages: int, states: int = 0) -> CpuCache:
        try:
            return CpuCache(shape, pages, states, self.step_tokens)
        except (MemoryError, TypeError, ValueError) as error:
            raise SetupError(f"cannot make a KV cache of {pages} pages: {error}") from error

    def executor(self, network: Network, cache: Cache, tokens: int) -> CpuExecutor:
        assert isinstance(cache, CpuCache)
        return CpuExecutor(self._machine, cache.core, network, tokens)


def _floats(values: NDArray[Any]) -> NDArray[np.float32]:
    return np.array(values, np.float32)
