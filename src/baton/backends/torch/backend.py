"""`Backend` over PyTorch."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from baton.backends.base import Cache, Quantize
from baton.backends.host import usable_memory, usable_threads
from baton.backends.layer_cache import CacheShape
from baton.backends.network import Network
from baton.backends.ops import Matrix
from baton.backends.quantize import plain
from baton.backends.torch import reference
from baton.backends.torch.cache import TorchCache
from baton.backends.torch.executor import TorchExecutor
from baton.backends.torch.graphs import cuda_recorder
from baton.backends.torch.kernels import Kernels
from baton.backends.torch.self_check import differences
from baton.backends.torch.weights import DeviceMatrix, upload_parts
from baton.checkpoints import footprint
from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.weights import Weight
from baton.request.errors import SetupError

_KERNEL_VERSION = 2  # raise it with any change that can alter a bit of a result
_BITS = {"none": None, "int8": 8, "int4": 4}
_KEPT_TYPES = ("Q4_0", "Q8_0")  # of GGUF; the others are widened
_WORKING_BYTES = 2 << 30  # for one step's activations, the logits, and the graphs


class TorchBackend:
    def __init__(self, quantize: Quantize = "none", device: str | None = None, threads: int | None = None) -> None:
        self.device = _usable_device(device)
        self.on_gpu = self.device.type == "cuda"
        self._quantize = quantize
        self.kernels: Kernels = reference
        torch.set_num_threads(threads or usable_threads())
        if self.on_gpu:
            from baton.backends.torch import triton_kernels

            self.kernels = triton_kernels

    @property
    def identity(self) -> str:
        """The CPU device's BLAS may order its sums by the thread count, so that is part of it there."""
        triton = f" triton {version('triton')}" if self.on_gpu else ""
        libraries = f"torch {torch.__version__}{triton} gguf {version('gguf')}"  # gguf widens most block formats here
        return f"{self.description}; {libraries} kernels {_KERNEL_VERSION} {self._quantize}"

    @property
    def description(self) -> str:
        if self.on_gpu:
            return f"torch, {torch.cuda.get_device_name(self.device)}"
        return f"torch, cpu, {torch.backends.cpu.get_cpu_capability().lower()}, {torch.get_num_threads()} threads"

    @property
    def step_tokens(self) -> int:
        return 2048 if self.on_gpu else 128

    def matrix(self, parts: Sequence[Weight], bias: NDArray[Any] | None = None) -> Matrix:
        return self._matrix(parts, bias, _BITS[self._quantize])

    def table(self, weight: Weight, exact: bool = False) -> Matrix:
        return self._matrix([weight], None, None if exact or self._quantize == "none" else 8)

    def require_room(self, checkpoint: Checkpoint) -> None:
        if not self.on_gpu:
            footprint.require_memory(checkpoint, self._quantize, usable_memory(), _KEPT_TYPES)

    def caching(self, checkpoint: Checkpoint) -> AbstractContextManager[None]:
        return nullcontext()

    def describe_weights(self, checkpoint: Checkpoint) -> str:
        return footprint.describe_weights(checkpoint, self._quantize, _KEPT_TYPES)

    def kv_bytes_available(self) -> int:
        if not self.on_gpu:
            return usable_memory() // 2
        with torch.cuda.device(self.device):
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info()
        return max(0, free - _WORKING_BYTES - total // 20)

    def weight_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def self_check(self, network: Network) -> list[str]:
        with self._room_for("a step's working memory; try --quantize"):
            found = differences(self, network)
        gc.collect()  # its graphs and cache must be gone before the pool is sized
        return found

    def cache(self, shape: CacheShape, pages: int, states: int = 0) -> TorchCache:
        with self._room_for("the KV pool; lower --kv-tokens"):
            return TorchCache(shape, pages, states, self.step_tokens, self.device)

    def executor(self, network: Network, cache: Cache, tokens: int) -> TorchExecutor:
        executor = TorchExecutor(network, cast(TorchCache, cache), tokens, self.kernels)
        if self.on_gpu and cast(TorchCache, cache).pages > 1:  # one page is for a trial step, which graphs only delay
            with self._room_for("a step's working memory; lower --kv-tokens"):
                executor.prepare(cuda_recorder(self.device))
        return executor

    def _matrix(self, parts: Sequence[Weight], bias: NDArray[Any] | None, bits: int | None) -> Matrix:
        plain_parts = [plain(part, bits) for part in parts]
        with self._room_for("the weights; try --quantize, or lower --kv-tokens if they are an update"):
            blocks = upload_parts(plain_parts, self.device)
            return DeviceMatrix(blocks, None if bias is None else self._floats(bias))

    def _floats(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(values.astype(np.float32)).to(self.device)

    @contextmanager
    def _room_for(self, what: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise SetupError(f"{self.device} has no room for {what}") from None


def _usable_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise SetupError(f"the torch backend cannot use device {name!r}; it takes cpu, cuda or cuda:N")
    if device.type == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", device.index or 0)
    if device.index >= torch.cuda.device_count():
        raise SetupError(
            f"there is no device {device}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
        )
    if torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        raise SetupError(f"{name} is too old: the kernels need compute capability 8.0; pass --backend cpu")
    if find_spec("triton") is None:
        raise SetupError("a GPU needs Triton; install Baton with its [gpu] extra, or pass --backend cpu")
    return device
