"""A network's operations, made ready for a device, and one pass through them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.backends.layer_cache import PAGE_TOKENS, WindowKV
from baton.backends.network import Adapter, Network, inputs_of
from baton.backends.ops import Linear, Operation
from baton.backends.step import Span
from baton.backends.torch.batch import Batch, Layout
from baton.backends.torch.cache import TorchCache
from baton.backends.torch.kernels import Kernels, Vectors
from baton.backends.torch.sampling import upload

Lowering = Callable[[Any, "Pass"], Tensor]


class TorchProgram:
    def __init__(
        self,
        network: Network,
        lowerings: dict[type[Operation], Lowering],
        kernels: Kernels,
        dtype: torch.dtype,
        cache: TorchCache,
    ) -> None:
        self.network, self.kernels, self.dtype, self.cache = network, kernels, dtype, cache
        self.adapters: dict[str, Adapter] = {}
        self.vectors = {operation: _vectors(operation, cache.device) for operation in network.program}
        self.readers = Counter(each for operation in network.program for each in inputs_of(operation))
        # What only matmuls read is made in their type. All else stays in float32.
        self.wide = {
            each
            for operation in network.program
            for name, each in vars(operation).items()
            if isinstance(each, Operation) and not (isinstance(operation, Linear) and name == "x") and name != "shares"
        }
        self._lowerings = lowerings

    def run(self, batch: Batch, spans: Sequence[Span] = (), progress: Callable[[], None] | None = None) -> Tensor:
        """A graph's recording has no spans, so it suits only operations that need none."""
        now = Pass(self, batch, spans, self.readers.copy())
        for now.place, operation in enumerate(self.network.program):
            now.results[operation] = self._lowerings[type(operation)](operation, now)
            for each in inputs_of(operation):
                now.readers[each] -= 1
                if not now.readers[each]:
                    del now.results[each]
            if progress and operation.cache:
                progress()
        return now.results[self.network.result]


@dataclass
class Pass:
    """One step, as an operation sees it."""

    program: TorchProgram
    batch: Batch
    spans: Sequence[Span]
    readers: Counter[Operation]  # that each result still has, the present one included
    place: int = 0  # of the present operation
    results: dict[Operation, Tensor] = field(default_factory=dict)
    _rings: dict[int, Batch] = field(default_factory=dict)

    def __getitem__(self, operation: Operation) -> Tensor:
        return self.results[operation]

    def empty(self, operation: Operation) -> Tensor:
        dtype = torch.float32 if operation in self.program.wide else self.program.dtype
        return self.batch.tokens.new_empty((len(self.batch.tokens), operation.width), dtype=dtype)

    def cache_of(self, operation: Operation) -> Tensor:
        return self.program.cache.layers[self.program.network.layer_of[operation]]

    def rows_by_span(self) -> Iterator[tuple[Span, slice]]:
        end = 0
        for span in self.spans:
            yield span, slice(end, end := end + len(span.tokens))

    def batch_in_ring(self, window: WindowKV) -> Batch:
        """The same rows, with pages that lie in each span's ring."""
        size = window.ring_pages(self.program.cache.longest_span)
        if size not in self._rings:
            spans = []
            for span in self.spans:
                pages = range((span.start + len(span.tokens)) // PAGE_TOKENS + 1)
                spans.append(replace(span, pages=[span.state * size + page % size for page in pages]))
            self._rings[size] = batch_of(spans, self.program.cache.device)
        return self._rings[size]


def batch_of(spans: Sequence[Span], device: torch.device) -> Batch:
    layout = Layout.fitting(spans)
    return layout.view(upload(layout.pack(spans), device))


def _vectors(operation: Operation, device: torch.device) -> Vectors:
    arrays = {name: value for name, value in vars(operation).items() if isinstance(value, np.ndarray)}
    return {name: torch.tensor(value, dtype=torch.float32, device=device) for name, value in arrays.items()}
