"""`Backend` over the C++ core."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray

from baton.backends.base import Cache, Quantize
from baton.backends.cpu import _core
from baton.backends.cpu.cache import CpuCache
from baton.backends.cpu.executor import CpuExecutor
from baton.backends.cpu.matrices import BITS, Matrices
from baton.backends.cpu.packing import instruction_set
from baton.backends.host import usable_memory, usable_threads
from baton.backends.layer_cache import CacheShape
from baton.backends.network import Network
from baton.backends.ops import Matrix
from baton.checkpoints import footprint
from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.weights import Weight
from baton.request.errors import SetupError


class CpuBackend:
    step_tokens = 256

    def __init__(self, quantize: Quantize = "none", threads: int | None = None) -> None:
        if quantize not in BITS:
            raise SetupError(f"quantize is {quantize!r}; it must be one of: {', '.join(BITS)}")
        threads = usable_threads() if threads is None else threads
        if not 1 <= threads <= 1024:
            raise SetupError(f"threads is {threads}; it must be from 1 to 1024")
        isa = instruction_set()
        self.identity = f"cpu kernels-{_core.KERNEL_VERSION} {quantize}"
        self.description = f"cpu, {isa}, {threads} thread{'s' * (threads > 1)}"
        self._machine = _core.Machine(isa, threads)
        self._quantize = quantize
        self._matrices = Matrices(self._machine, quantize)

    def matrix(self, parts: Sequence[Weight], bias: NDArray[Any] | None = None) -> Matrix:
        return self._matrices.matrix(parts, bias)

    def table(self, weight: Weight, exact: bool = False) -> Matrix:
        return self._matrices.table(weight, exact)

    def caching(self, checkpoint: Checkpoint) -> AbstractContextManager[None]:
        return self._matrices.cached(checkpoint.name, checkpoint.content_hash)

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
