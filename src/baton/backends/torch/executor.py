"""Runs steps: the forward pass, then logits and sampling for its output rows."""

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
from baton.backends.step import Draw, Drawn, Outcome, Span, Step
from baton.backends.torch.batch import PageTables, SpanArrays, upload
from baton.backends.torch.cache import TorchCache
from baton.backends.torch.draws import DrawTables
from baton.backends.torch.graphs import SIZES, Recorder, StepGraphs, can_record
from baton.backends.torch.kernels import Kernels, linear
from baton.backends.torch.operations import LOWERINGS
from baton.backends.torch.program import TorchProgram
from baton.backends.torch.sampling import sample
from baton.backends.torch.weights import Dense, DeviceMatrix
from baton.request.generation import Sampling

_LOGIT_ROWS = 256  # at once, which bounds their memory


class TorchExecutor(Executor):
    def __init__(self, network: Network, cache: TorchCache, tokens: int, kernels: Kernels) -> None:
        self._network, self._cache, self._kernels = network, cache, kernels
        self._device = cache.device
        self._head = cast(DeviceMatrix | None, network.head)
        self._dtype = _activation_type(network, self._device)
        self._program = TorchProgram(network, LOWERINGS, kernels, self._dtype, cache)
        self._page_tables = PageTables()
        self._draw_tables = DrawTables(min(tokens, network.output_width), self._device)
        self._graphs: StepGraphs | None = None

    def prepare(self, record: Recorder) -> None:
        """Record the graphs, if the network allows. That compiles the kernels, so no request waits for the compiler."""
        if self._head is None or not can_record(self._network):
            return
        with self._on_device():
            self._graphs = StepGraphs(self._program, record)
            hidden = torch.zeros((_LOGIT_ROWS, self._head.columns), dtype=self._dtype, device=self._device)
            for rows in (size for size in SIZES if size <= _LOGIT_ROWS):
                linear(self._kernels, hidden[:rows], self._head)
            draws = [Draw(Sampling(), 0, 0)]
            self._draw([Span([0], 0, [], 1, draws)], draws, hidden[:1])

    def run(self, step: Step, progress: Callable[[], None] | None = None) -> list[Outcome]:
        spans, outcomes = step.spans, []
        arrays, draws = self._page_tables.arrays(spans), [draw for span in spans for draw in span.draws]
        if spans:
            self._check(spans, arrays, draws)
        with self._on_device():
            for copy in step.before:
                self._cache.copy(copy)
            if spans:
                hidden = self._forward(spans, arrays, progress)
                for copy in step.after:
                    self._cache.copy(copy)
                outcomes = self._serve(spans, arrays, draws, hidden)
            if self._device.type == "cuda":  # the step is timed, and other threads may now read what it wrote
                torch.cuda.current_stream().synchronize()
        return outcomes

    def add_adapter(self, name: str, adapter: Adapter) -> None:
        self._program.adapters[name] = adapter

    def remove_adapter(self, name: str) -> None:
        self._program.adapters.pop(name, None)

    def _forward(self, spans: Sequence[Span], arrays: SpanArrays, progress: Callable[[], None] | None) -> Tensor:
        adapted = self._program.adapters and any(span.adapter for span in spans)
        if self._graphs is not None and self._graphs.cover(arrays) and not adapted:
            return self._graphs.run(spans, arrays)
        return self._program.run(self._program.batches_of(spans, arrays), spans, progress)

    def _serve(self, spans: Sequence[Span], arrays: SpanArrays, draws: list[Draw], hidden: Tensor) -> list[Outcome]:
        ends = arrays.lengths.cumsum().tolist()
        drawing = hidden
        if len(draws) < len(hidden):
            rows = [row for span, end in zip(spans, ends, strict=True) for row in range(end - len(span.draws), end)]
            drawing = hidden[upload(np.array(rows, np.int64), self._device)]
        drawn, at = self._draw(spans, draws, drawing) if draws else [], 0
        outcomes: list[Outcome] = []
        for span, end in zip(spans, ends, strict=True):
            if span.draws or not span.outputs:
                outcomes.append(drawn[at : (at := at + span.outputs)])
            else:
                outcomes.append(torch.cat([*self._outputs(hidden[end - span.outputs : end])]).float().cpu().numpy())
        return outcomes

    def _draw(self, spans: Sequence[Span], draws: list[Draw], hidden: Tensor) -> list[Drawn]:
        """The table is made while the device is still busy with the forward pass."""
        table = self._draw_tables.table(spans, draws)
        drawn: list[Drawn] = []
        for logits in self._outputs(hidden):
            start, end = len(drawn), len(drawn) + len(logits)
            drawn += sample(self._kernels, logits, draws[start:end], table.rows(start, end))
        return drawn

    def _outputs(self, hidden: Tensor) -> Iterator[Tensor]:
        for start in range(0, len(hidden), _LOGIT_ROWS):
            out = hidden[start : start + _LOGIT_ROWS]
            if self._head:
                out = linear(self._kernels, out.to(self._dtype), self._head)
            if cap := self._network.soft_cap:
                self._kernels.activate(out * (1 / cap), "tanh", False, out)
                out *= cap
            yield out

    def _check(self, spans: Sequence[Span], arrays: SpanArrays, draws: list[Draw]) -> None:
        """On a GPU a bad index would end every request, or quietly read another's memory."""
        tokens, pages, starts, lengths, page_counts = arrays
        ends, cache, network = starts + lengths, self._cache, self._network
        if starts.min() < 0 or lengths.min() < 1 or ends.max() > network.context:
            raise ValueError("a span is empty, or lies beyond the context")
        for span in spans:
            if not 0 <= span.outputs <= len(span.tokens) or (span.draws and len(span.draws) != span.outputs):
                raise ValueError("a span has more outputs than tokens, or not one draw for each")
        if tokens.min() < 0 or tokens.max() >= network.vocab_size:
            raise ValueError("a token id lies outside the vocabulary")
        given = [draw.given for draw in draws if draw.given is not None]
        if given and not 0 <= min(given) <= max(given) < network.output_width:
            raise ValueError("a given token lies outside the vocabulary")
        if (page_counts * PAGE_TOKENS < ends).any() or pages.min() < 0 or pages.max() >= cache.pages:
            raise ValueError("a span has too few pages, or one outside the cache")
        if cache.state_bytes and not all(0 <= span.state < cache.states for span in spans):
            raise ValueError("a span's state is outside the cache")
        if lengths.max() > cache.longest_span and network.cache_shape.has_windows:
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
