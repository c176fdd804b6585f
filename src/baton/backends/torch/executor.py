"""Runs steps: the forward pass, then logits and sampling for its output rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.base import Executor, Launched
from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.network import Adapter, Network
from baton.backends.ops import Embed
from baton.backends.step import UNREAD, Draw, Outcome, Span, Step
from baton.backends.torch.batch import Layout, SpanArrays
from baton.backends.torch.cache import TorchCache
from baton.backends.torch.draws import DrawTables
from baton.backends.torch.graphs import SIZES, Recorder, StepGraphs, can_record
from baton.backends.torch.kernels import Kernels, linear
from baton.backends.torch.operations import LOWERINGS
from baton.backends.torch.program import TorchProgram
from baton.backends.torch.sampling import Sample
from baton.backends.torch.transfers import Moment, Readback, upload
from baton.backends.torch.weights import Dense, DeviceMatrix
from baton.request.generation import Sampling

_LOGIT_ROWS = 256  # at once, which bounds their memory

_Read = Callable[[], list[Outcome]]


class _Queued:
    """A step in the device's queue."""

    def __init__(self, device: torch.device, began: Moment, serve: Callable[[], _Read]) -> None:
        self._device, self._began, self._serve = device, began, serve

    def serve(self) -> None:
        with _on(self._device):
            self._read, self._ended = self._serve(), Moment(self._device)

    def wait(self) -> tuple[list[Outcome], float]:
        return self._read(), self._ended.seconds_since(self._began)


class TorchExecutor(Executor):
    def __init__(self, network: Network, cache: TorchCache, tokens: int, kernels: Kernels) -> None:
        self._network, self._cache, self._kernels = network, cache, kernels
        self._device = cache.device
        self._head = cast(DeviceMatrix | None, network.head)
        self._dtype = _activation_type(network, self._device)
        self._program = TorchProgram(network, LOWERINGS, kernels, self._dtype, cache)
        self._draw_tables = DrawTables(min(tokens, network.output_width), self._device)
        longest_table = min(-(-network.context // PAGE_TOKENS), cache.pages)
        self._page_tables = self._program.page_tables(SIZES[-1] * longest_table)
        self._graphs: StepGraphs | None = None
        self._samples: list[Sample] = []  # of the last step
        self._last_draws: dict[int, int] = {}  # each sequence's last among those
        self.queues = self._head is not None and can_record(network)  # any other keeps the host busy or waiting

    def prepare(self, record: Recorder) -> None:
        """Record the graphs, if the network allows. That compiles the kernels, so no request waits for the compiler."""
        if self._head is None or not self.queues:
            return
        with _on(self._device):
            self._graphs = StepGraphs(self._program, self._page_tables, record)
            hidden = torch.zeros((_LOGIT_ROWS, self._head.columns), dtype=self._dtype, device=self._device)
            for rows in (size for size in SIZES if size <= _LOGIT_ROWS):
                linear(self._kernels, hidden[:rows], self._head)
            draws = [Draw(Sampling(), 0, 0)]
            self._draw([Span([0], 0, [], 1, draws)], draws, hidden[:1])

    def run(self, step: Step, progress: Callable[[], None] | None = None) -> list[Outcome]:
        launched = self.launch(step, progress)
        launched.serve()
        return launched.wait()[0]

    def launch(self, step: Step, progress: Callable[[], None] | None = None) -> Launched:
        spans, arrays = step.spans, SpanArrays.of(step.spans)
        unread = self._find_unread(spans, arrays)
        if spans:
            self._check(spans, arrays)
        with _on(self._device):
            began = Moment(self._device)
            forward = self._load(spans, arrays, unread, progress) if spans else None
            for copy in step.before:
                self._cache.copy(copy)
            hidden = forward() if forward else None
            for copy in step.after:
                self._cache.copy(copy)
        return _Queued(self._device, began, partial(self._serve, spans, arrays, hidden))

    def add_adapter(self, name: str, adapter: Adapter) -> None:
        self._program.adapters[name] = adapter

    def remove_adapter(self, name: str) -> None:
        self._program.adapters.pop(name, None)

    def _find_unread(self, spans: Sequence[Span], arrays: SpanArrays) -> NDArray[np.int64]:
        """The rows whose tokens are on the device, and below each its draw of the last step. They get a 0 for now."""
        rows = arrays.lengths.cumsum() - 1
        unread = np.flatnonzero(arrays.lengths == 1)
        unread = unread[arrays.tokens[rows[unread]] == UNREAD]
        try:
            draws = [self._last_draws[spans[index].sequence] for index in unread.tolist()]
        except KeyError:
            raise ValueError("a span lacks its token, and its sequence drew none in the last step") from None
        arrays.tokens[rows[unread]] = 0
        return np.array([rows[unread], draws], np.int64)

    def _load(
        self, spans: Sequence[Span], arrays: SpanArrays, unread: NDArray[np.int64], progress: Callable[[], None] | None
    ) -> Callable[[], Tensor]:
        """Put the spans on the device, which leaves the cache alone, and return their forward pass."""
        pages = int(arrays.page_counts.sum())
        tables = self._page_tables if pages <= self._page_tables.size else self._program.page_tables(pages)
        tables.load(spans, arrays)
        adapted = self._program.adapters and any(span.adapter for span in spans)
        if self._graphs is not None and self._graphs.cover(arrays, tables) and not adapted:
            tokens, run = self._graphs.load(arrays)
        else:
            batches = tables.batches(arrays, Layout(len(arrays.tokens), self._program.tile_tokens))
            tokens, run = batches[0].tokens, partial(self._program.run, batches, spans, progress)
        if unread.size:
            rows, draws = upload(unread, self._device)
            chosen = torch.cat([each.chosen for each in self._samples])
            tokens.index_copy_(0, rows, chosen[draws].clamp_(min=0).int())  # a draw that failed is -1
        return run

    def _serve(self, spans: Sequence[Span], arrays: SpanArrays, hidden: Tensor | None) -> _Read:
        if hidden is None:  # only copies, which leave the last draws for the next step
            return list
        draws, ends = [draw for span in spans for draw in span.draws], arrays.lengths.cumsum().tolist()
        self._check_wants(spans, draws)
        drawing = hidden
        if len(draws) < len(hidden):
            rows = [row for span, end in zip(spans, ends, strict=True) for row in range(end - len(span.draws), end)]
            drawing = hidden[upload(np.array(rows, np.int64), self._device)]
        self._samples = samples = self._draw(spans, draws, drawing) if draws else []
        self._last_draws = dict(zip([span.sequence for span in spans for _ in span.draws], count()))
        undrawn = {
            index: Readback(torch.cat([*self._outputs(hidden[end - span.outputs : end])]).float())
            for index, (span, end) in enumerate(zip(spans, ends, strict=True))
            if span.outputs and not span.draws
        }

        def read() -> list[Outcome]:
            drawn, at = [each for sample in samples for each in sample.read()], 0
            outcomes: list[Outcome] = [drawn[at : (at := at + len(span.draws))] for span in spans]
            for index, readback in undrawn.items():
                outcomes[index] = readback.read()[0].numpy()
            return outcomes

        return read

    def _draw(self, spans: Sequence[Span], draws: list[Draw], hidden: Tensor) -> list[Sample]:
        table, samples, end = self._draw_tables.table(spans, draws), [], 0
        for logits in self._outputs(hidden):
            start, end = end, end + len(logits)
            samples.append(Sample(self._kernels, logits, draws[start:end], table.rows(start, end)))
        return samples

    def _outputs(self, hidden: Tensor) -> Iterator[Tensor]:
        for start in range(0, len(hidden), _LOGIT_ROWS):
            out = hidden[start : start + _LOGIT_ROWS]
            if self._head:
                out = linear(self._kernels, out.to(self._dtype), self._head)
            if cap := self._network.soft_cap:
                self._kernels.activate(out * (1 / cap), "tanh", False, out)
                out *= cap
            yield out

    def _check(self, spans: Sequence[Span], arrays: SpanArrays) -> None:
        """On a GPU a bad index would end every request, or quietly read another's memory."""
        tokens, starts, lengths, page_counts = arrays
        ends, cache, network = starts + lengths, self._cache, self._network
        if starts.min() < 0 or lengths.min() < 1 or ends.max() > network.context:
            raise ValueError("a span is empty, or lies beyond the context")
        if tokens.min() < 0 or tokens.max() >= network.vocab_size:
            raise ValueError("a token id lies outside the vocabulary")
        if (page_counts * PAGE_TOKENS < ends).any():
            raise ValueError("a span has too few pages")
        if cache.state_bytes and not all(0 <= span.state < cache.states for span in spans):
            raise ValueError("a span's state is outside the cache")
        if lengths.max() > cache.longest_span and network.cache_shape.has_windows:
            raise ValueError("a span is too long for a window's ring")

    def _check_wants(self, spans: Sequence[Span], draws: list[Draw]) -> None:
        for span in spans:
            if not 0 <= span.outputs <= len(span.tokens) or (span.draws and len(span.draws) != span.outputs):
                raise ValueError("a span has more outputs than tokens, or not one draw for each")
        given = [draw.given for draw in draws if draw.given is not None]
        if given and not 0 <= min(given) <= max(given) < self._network.output_width:
            raise ValueError("a given token lies outside the vocabulary")


def _on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the calling thread's current device, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _activation_type(network: Network, device: torch.device) -> torch.dtype:
    """The type that the model is stored in. Quantized ones get bfloat16, which cannot overflow."""
    table = network.head or next(each.table for each in network.program if isinstance(each, Embed))
    block = cast(DeviceMatrix, table).blocks[0]
    if isinstance(block, Dense):
        return block.values.dtype
    return torch.bfloat16 if device.type == "cuda" else torch.float32
