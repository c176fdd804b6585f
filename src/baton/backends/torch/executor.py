"""Runs steps: the forward pass, then logits and sampling for a few rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import cast

import numpy as np
import torch
from torch import Tensor

from baton.backends.base import Executor
from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.network import Adapter, Network
from baton.backends.ops import Embed
from baton.backends.step import Drawn, Outcome, Span, Step
from baton.backends.torch.cache import TorchCache
from baton.backends.torch.graphs import SIZES, DecodeGraphs, Recorder
from baton.backends.torch.kernels import Kernels, linear
from baton.backends.torch.operations import LOWERINGS
from baton.backends.torch.program import TorchProgram, batch_of
from baton.backends.torch.sampling import sample, upload
from baton.backends.torch.weights import Dense, DeviceMatrix

_LOGIT_ROWS = 64


class TorchExecutor(Executor):
    def __init__(self, network: Network, cache: TorchCache, tokens: int, kernels: Kernels) -> None:
        self._network, self._cache, self._kernels = network, cache, kernels
        self._tokens = min(tokens, network.output_width)
        self._device = cache.device
        self._head = cast(DeviceMatrix | None, network.head)
        self._dtype = _activation_type(network, self._device)
        self._program = TorchProgram(network, LOWERINGS, kernels, self._dtype, cache)
        self._graphs: DecodeGraphs | None = None

    def prepare(self, record: Recorder) -> None:
        """Record the decode graphs. That compiles every kernel, so no request waits for the compiler."""
        if self._head is None or self._cache.state_bytes:
            return
        span_pages = -(-self._network.context // PAGE_TOKENS)
        with self._on_device():
            self._graphs = DecodeGraphs(self._program.run, record, span_pages, self._device)
            hidden = self._head.blocks[0].rows(slice(1)).to(self._dtype)
            for rows in (size for size in SIZES if size <= _LOGIT_ROWS):
                linear(self._kernels, hidden.repeat(rows, 1), self._head)

    def run(self, step: Step, progress: Callable[[], None] | None = None) -> list[Outcome]:
        for span in step.spans:
            self._check(span)
        with self._on_device():
            for copy in step.before:
                self._cache.copy(copy)
            if not step.spans:
                return []
            hidden = self._forward(step.spans, progress)
            for copy in step.after:
                self._cache.copy(copy)
            return self._serve(step.spans, hidden)

    def add_adapter(self, name: str, adapter: Adapter) -> None:
        self._program.adapters[name] = adapter

    def remove_adapter(self, name: str) -> None:
        self._program.adapters.pop(name, None)

    def _forward(self, spans: Sequence[Span], progress: Callable[[], None] | None) -> Tensor:
        if self._graphs is not None and self._graphs.cover(spans) and not any(span.adapter for span in spans):
            return self._graphs.run(spans)
        return self._program.run(batch_of(spans, self._device), spans, progress)

    def _serve(self, spans: Sequence[Span], hidden: Tensor) -> list[Outcome]:
        ends = np.cumsum([len(span.tokens) for span in spans]).tolist()
        wanted = [range(end - span.outputs, end) for span, end in zip(spans, ends, strict=True)]
        draws = [draw for span in spans for draw in span.draws]
        drawn: list[Drawn] = []
        for logits in self._outputs(
            hidden, [r for s, rows in zip(spans, wanted, strict=True) if s.draws for r in rows]
        ):
            drawn += sample(logits, draws[len(drawn) : len(drawn) + len(logits)], self._tokens)
        outcomes: list[Outcome] = []
        at = 0
        for span, rows in zip(spans, wanted, strict=True):
            if span.draws or not rows:
                outcomes.append(drawn[at : (at := at + span.outputs)])
            else:
                outcomes.append(torch.cat([*self._outputs(hidden, rows)]).float().cpu().numpy())
        return outcomes

    def _outputs(self, hidden: Tensor, rows: Sequence[int]) -> Iterator[Tensor]:
        if len(rows) < len(hidden):
            hidden = hidden[upload(np.array(rows, np.int64), self._device)]
        for start in range(0, len(rows), _LOGIT_ROWS):
            out = hidden[start : start + _LOGIT_ROWS]
            if self._head:
                out = linear(self._kernels, out.to(self._dtype), self._head)
            if cap := self._network.soft_cap:
                self._kernels.activate(out * (1 / cap), "tanh", False, out)
                out *= cap
            yield out

    def _check(self, span: Span) -> None:
        """On a GPU a bad index would end every request, or quietly read another's memory."""
        end, cache = span.start + len(span.tokens), self._cache
        if not (0 <= span.start < end <= self._network.context and 0 <= span.outputs <= len(span.tokens)):
            raise ValueError("a span is empty, lies beyond the context, or has more outputs than tokens")
        if span.draws and len(span.draws) != span.outputs:
            raise ValueError("there must be one draw for each output row")
        if min(span.tokens) < 0 or max(span.tokens) >= self._network.vocab_size:
            raise ValueError("a token id lies outside the vocabulary")
        if len(span.pages) * PAGE_TOKENS < end or min(span.pages) < 0 or max(span.pages) >= cache.pages:
            raise ValueError("a span has too few pages, or one outside the cache")
        if cache.state_bytes and not 0 <= span.state < cache.states:
            raise ValueError("a span's state is outside the cache")
        if len(span.tokens) > cache.longest_span and self._network.cache_shape.has_windows:
            raise ValueError("a span is too long for a window's ring")

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton launches on the calling thread's current device, wherever the tensors are."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


def _activation_type(network: Network, device: torch.device) -> torch.dtype:
    """The type that the model is stored in. Quantized ones get bfloat16, which cannot overflow."""
    table = network.head or next(each.table for each in network.program if isinstance(each, Embed))
    block = cast(DeviceMatrix, table).blocks[0]
    if isinstance(block, Dense):
        return block.values.dtype
    return torch.bfloat16 if device.type == "cuda" else torch.float32
