"""Runs steps: the forward pass, then logits and sampling for a few rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.base import PAGE_TOKENS, Draw, Span
from baton.backends.ops import Network, Rope
from baton.backends.torch.batch import Batch, Layout
from baton.backends.torch.cache import TorchCache
from baton.backends.torch.graphs import SIZES, DecodeGraphs, Recorder
from baton.backends.torch.ops import Kernels, TorchOps, linear
from baton.backends.torch.sampling import sample, upload
from baton.backends.torch.weights import Dense, DeviceMatrix
from baton.request.events import Logprob

_LOGIT_ROWS = 64


class TorchExecutor:
    def __init__(self, network: Network, cache: TorchCache, tokens: int, kernels: Kernels) -> None:
        self._network, self._cache, self._kernels = network, cache, kernels
        self._tokens = min(tokens, network.vocab_size)
        self._device = cache.data.device
        self._head = cast(DeviceMatrix, network.head)
        self._dtype = _activation_type(self._head, self._device)
        # No bound method: a cycle through the graphs would keep replaced weights on the device until a collection.
        self._forward = partial(_forward, network, kernels, self._dtype, cache.data, {})
        self._graphs: DecodeGraphs | None = None

    def prepare(self, record: Recorder) -> None:
        """Record the decode graphs. That compiles every kernel, so no request waits for the compiler."""
        span_pages = -(-self._network.context // PAGE_TOKENS)
        with self._on_device():
            self._graphs = DecodeGraphs(self._forward, record, span_pages, self._device)
            hidden = self._head.blocks[0].rows(slice(1)).to(self._dtype)
            for rows in (size for size in SIZES if size <= _LOGIT_ROWS):
                linear(self._kernels, hidden.repeat(rows, 1), self._head)

    def step(self, spans: Sequence[Span], draws: Sequence[Draw]) -> list[tuple[int, Logprob | None]]:
        if len(draws) != sum(span.outputs for span in spans):
            raise ValueError("there must be one draw for each output row")
        results: list[tuple[int, Logprob | None]] = []
        with self._on_device():
            for logits in self._logits(spans):
                results += sample(logits, draws[len(results) : len(results) + len(logits)], self._tokens)
        return results

    def logits(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        with self._on_device():
            parts = [logits.cpu().numpy() for logits in self._logits(spans)]
        return np.concatenate(parts) if parts else np.empty((0, self._network.vocab_size), np.float32)

    def _logits(self, spans: Sequence[Span]) -> Iterator[Tensor]:
        if not spans:
            return
        wanted: list[int] = []
        end = 0
        for span in spans:
            self._check(span)
            end += len(span.tokens)
            wanted += range(end - span.outputs, end)
        if self._graphs is not None and self._graphs.cover(spans):
            hidden = self._graphs.run(spans)
        else:
            layout = Layout.fitting(spans)
            hidden = self._forward(layout.view(upload(layout.pack(spans), self._device)))
        if len(wanted) < end:
            hidden = hidden[upload(np.array(wanted, np.int64), self._device)]
        for start in range(0, len(wanted), _LOGIT_ROWS):
            yield linear(self._kernels, hidden[start : start + _LOGIT_ROWS], self._head)

    def _check(self, span: Span) -> None:
        """On a GPU a bad index would end every request, or quietly read another's memory."""
        end = span.start + len(span.tokens)
        if not (0 <= span.start < end <= self._network.context and 0 <= span.outputs <= len(span.tokens)):
            raise ValueError("a span is empty, lies beyond the context, or has more outputs than tokens")
        if min(span.tokens) < 0 or max(span.tokens) >= self._network.vocab_size:
            raise ValueError("a token id lies outside the vocabulary")
        if len(span.pages) * PAGE_TOKENS < end or min(span.pages) < 0 or max(span.pages) >= self._cache.pages:
            raise ValueError("a span has too few pages, or one outside the KV pool")

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton launches on the calling thread's current device, wherever the tensors are."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


def _forward(
    network: Network, kernels: Kernels, dtype: torch.dtype, cache: Tensor, frequencies: dict[Rope, Tensor], batch: Batch
) -> Tensor:
    return cast(Tensor, network.forward(TorchOps(kernels, dtype, cache, frequencies, batch)))


def _activation_type(head: DeviceMatrix, device: torch.device) -> torch.dtype:
    """The type that the model is stored in. Quantized ones get bfloat16, which cannot overflow."""
    block = head.blocks[0]
    if isinstance(block, Dense):
        return block.values.dtype
    return torch.bfloat16 if device.type == "cuda" else torch.float32
