"""Decode steps as CUDA graphs: one launch in place of several hundred."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from baton.backends.step import Span
from baton.backends.torch.batch import Batch, Layout

Pass = Callable[[], Tensor]
Recorder = Callable[[Pass], Pass]

SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)


class DecodeGraphs:
    """One recording a size. All read the same buffer, and a step is padded up to the next size."""

    def __init__(self, forward: Callable[[Batch], Tensor], record: Recorder, span_pages: int, device: torch.device):
        largest = Layout(SIZES[-1], SIZES[-1]).size(SIZES[-1] * span_pages)
        self._buffer = torch.zeros(largest, dtype=torch.int32, device=device)
        self._replays: dict[int, Pass] = {}
        for size in reversed(SIZES):  # the smaller ones reuse the memory of the larger
            self._load([], size)  # nothing but padding, so recording leaves the cache alone
            self._replays[size] = record(partial(forward, Layout(size, size).view(self._buffer)))

    @staticmethod
    def cover(spans: Sequence[Span]) -> bool:
        return len(spans) <= SIZES[-1] and all(len(span.tokens) == 1 for span in spans)

    def run(self, spans: Sequence[Span]) -> Tensor:
        """The result is good until the next run."""
        size = SIZES[bisect_left(SIZES, len(spans))]
        self._load(spans, size)
        return self._replays[size]()[: len(spans)]

    def _load(self, spans: Sequence[Span], size: int) -> None:
        packed = torch.from_numpy(Layout(size, size).pack(spans))
        self._buffer[: len(packed)].copy_(packed)


def cuda_recorder(device: torch.device) -> Recorder:
    """Its graphs share one memory pool, which is safe because they never run at once."""
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def record(run: Pass) -> Pass:
        run()  # kernels cannot be compiled or loaded during a capture
        graph = torch.cuda.CUDAGraph()
        # Thread-local, since new weights are prepared beside the thread that serves the old ones.
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            result = run()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    return record
