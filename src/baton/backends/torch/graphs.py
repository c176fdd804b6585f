"""Steps as CUDA graphs: one launch in place of several hundred."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from baton.backends import ops
from baton.backends.network import Network
from baton.backends.torch.batch import Layout, SpanArrays
from baton.backends.torch.kernels import has_triton_kernel
from baton.backends.torch.page_tables import PageTables
from baton.backends.torch.program import TorchProgram
from baton.backends.torch.transfers import staged

Replay = Callable[[], Tensor]
Recorder = Callable[[Replay], Replay]

# Rows, of any spans. A larger step should keep the card busy for longer than Python needs to launch it.
SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512)
_ROW_BY_ROW = (
    *(ops.Linear, ops.Norm, ops.Activate, ops.Add, ops.Multiply, ops.Scale),
    *(ops.Slice, ops.Rope, ops.Pick, ops.ScaleByPosition),
)


def can_record(network: Network) -> bool:
    """Whether no operation looks at the spans, or reads anything back from the device."""

    def suits(each: ops.Operation) -> bool:
        if isinstance(each, ops.Attend):
            return has_triton_kernel(each)
        return each.by != "text" if isinstance(each, ops.Embed) else isinstance(each, _ROW_BY_ROW)

    return all(map(suits, network.program))


class StepGraphs:
    """One recording a size. All read the same buffers, and a step is padded up to the next size."""

    def __init__(self, program: TorchProgram, tables: PageTables, record: Recorder) -> None:
        self._tables = tables
        self._layouts = [Layout(size, program.tile_tokens) for size in SIZES]
        largest, nothing = self._layouts[-1].size, SpanArrays.of([])
        self._buffers = [torch.zeros(largest, dtype=torch.int32, device=program.cache.device) for _ in program.rings]
        self._replays: dict[int, Replay] = {}
        tables.load([], nothing)
        for layout in reversed(self._layouts):  # the smaller ones reuse the memory of the larger
            self._fill_buffers(nothing, layout)  # only padding, so recording leaves the cache alone
            batches = [*map(layout.view, self._buffers, tables.on_device)]
            self._replays[layout.rows] = record(partial(program.run, batches))

    def cover(self, arrays: SpanArrays, tables: PageTables) -> bool:
        return len(arrays.tokens) <= SIZES[-1] and tables is self._tables

    def load(self, arrays: SpanArrays) -> tuple[Tensor, Replay]:
        """The step's tokens on the device, and what runs it. The result of that is good until the next run."""
        rows = len(arrays.tokens)
        layout = self._layouts[bisect_left(SIZES, rows)]
        self._fill_buffers(arrays, layout)
        return self._buffers[0][:rows], lambda: self._replays[layout.rows]()[:rows]

    def _fill_buffers(self, arrays: SpanArrays, layout: Layout) -> None:
        for buffer, packed in zip(self._buffers, self._tables.pack(arrays, layout), strict=True):
            buffer[: len(packed)].copy_(staged(packed, buffer.device), non_blocking=True)


def cuda_recorder(device: torch.device) -> Recorder:
    """Its graphs share one memory pool, which is safe because they never run at once."""
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def record(run: Replay) -> Replay:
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
