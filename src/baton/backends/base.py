"""What an engine is written against: a backend, its cache, and an executor of steps."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from baton.backends.layer_cache import CacheShape
from baton.backends.network import Adapter, Loader, Network
from baton.backends.step import Outcome, Span, Step
from baton.checkpoints.checkpoint import Checkpoint

Quantize = Literal["none", "int8", "int4"]
Bytes = NDArray[np.uint8]


class Cache(Protocol):
    """Storage only. What the bytes mean is the backend's affair, and is covered by its identity."""

    @property
    def token_bytes(self) -> int: ...

    @property
    def state_bytes(self) -> int: ...

    def read(self, pages: Sequence[int], begin: int, end: int) -> Bytes:
        """A fresh [end - begin, token_bytes], for those positions of a sequence with these pages."""

    def write(self, pages: Sequence[int], begin: int, rows: Bytes) -> None: ...

    def read_state(self, state: int, begin: int, end: int) -> Bytes:
        """A fresh copy of the bytes [begin, end)."""

    def write_state(self, state: int, begin: int, data: Bytes) -> None: ...


class Launched(Protocol):
    """A step that has been handed over. Until `serve`, its spans' outputs and draws may change."""

    def serve(self) -> None:
        """Hand over what the spans want, before the next launch."""

    def wait(self) -> tuple[list[Outcome], float]:
        """One outcome a span, and the seconds that the step took."""


@dataclass(slots=True)
class _PutOff:
    """A step of an executor that has no queue."""

    run: Callable[[], list[Outcome]]

    def serve(self) -> None:
        pass

    def wait(self) -> tuple[list[Outcome], float]:
        began = time.monotonic()
        return self.run(), time.monotonic() - began


class Executor(Protocol):
    """A network bound to a cache."""

    queues: bool = False  # whether a step may be launched while the last one runs, and so take `UNREAD` tokens

    def run(self, step: Step, progress: Callable[[], None] | None = None) -> list[Outcome]:
        """One outcome a span. Steps launched earlier have ended by then.

        `progress` is called now and then while a long step advances.
        """

    def launch(self, step: Step, progress: Callable[[], None] | None = None) -> Launched:
        """As `run`, in parts. Steps take effect in the order of their launches."""
        return _PutOff(partial(self.run, step, progress))

    def add_adapter(self, name: str, adapter: Adapter) -> None: ...

    def remove_adapter(self, name: str) -> None: ...

    def logits(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """The output rows of spans that have no draws, as one array."""
        rows = [each for each in self.run(Step(spans)) if isinstance(each, np.ndarray)]
        return np.concatenate(rows) if rows else np.empty((0, 0), np.float32)


class Backend(Loader, Protocol):
    @property
    def identity(self) -> str:
        """All that decides this backend's bits: its name, kernel version and quantization, and the model of a GPU."""

    @property
    def description(self) -> str:
        """For people, such as "cpu, avx2, 2 threads"."""

    @property
    def step_tokens(self) -> int:
        """A good number of tokens for one step. No span may be longer if the network has windows."""

    def require_room(self, checkpoint: Checkpoint) -> None:
        """Raises `SetupError`, with what would fit, if the weights cannot."""

    def caching(self, checkpoint: Checkpoint) -> AbstractContextManager[None]:
        """Around a checkpoint's load: the backend may keep its finished weights for the next start."""

    def describe_weights(self, checkpoint: Checkpoint) -> str:
        """For people, such as "as stored"."""

    def kv_bytes_available(self) -> int:
        """What a cache may take, now that the weights are loaded."""

    def cache(self, shape: CacheShape, pages: int, states: int = 0) -> Cache: ...

    def executor(self, network: Network, cache: Cache, tokens: int) -> Executor:
        """`tokens` is the tokenizer's size: ids from there on are never sampled or listed."""


@runtime_checkable
class GpuBackend(Protocol):
    """What a backend that can use a GPU offers besides. An engine asks for it only if `on_gpu`."""

    on_gpu: bool

    def weight_bytes(self) -> int:
        """What the loaded weights take on the card."""

    def self_check(self, network: Network) -> list[str]:
        """The cases, for people, in which a row's bits differed from those that it has alone."""
