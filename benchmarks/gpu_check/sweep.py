"""Times the kernels under prepared settings, the present one first, and says which of them keep its bits.

A rehearsal runs two settings of each in Triton's interpreter.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from unittest.mock import patch

import torch

from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.ops import Attend, Operation
from baton.backends.step import Span
from baton.backends.torch.batch import LANES, Layout
from baton.backends.torch.weights import Dense
from benchmarks.gpu_check.model import ModelShape, open_device, pages_of
from benchmarks.gpu_check.speed import seconds
from tests.backends.torch.device import interpreter_fault
from tests.backends.torch.rows import rows_of

# By the step's tokens: a tile's tokens and outputs, warps, and stages.
TILES = {
    1: [(16, 64, 4, 4), (16, 64, 4, 12), (16, 32, 4, 8), (16, 128, 4, 6)],
    32: [(32, 64, 4, 8), (64, 64, 4, 8), (64, 128, 4, 4)],
    256: [(64, 64, 4, 5), (64, 128, 4, 4), (128, 64, 4, 4), (128, 128, 8, 4)],
    2048: [(128, 128, 8, 4), (256, 128, 8, 3), (128, 256, 8, 3), (256, 128, 8, 4)],
}
KEY_LOOPS = [(64, 2), (64, 4), (32, 4), (128, 2), (128, 3)]  # keys in a turn, and stages


def measure(device: str) -> Iterator[dict]:
    if device == "cpu" and (fault := interpreter_fault()):
        yield {"name": "all settings", "skipped": fault}
        return
    os.environ["TRITON_INTERPRET"] = str(int(device == "cpu"))
    backend, shape = open_device(device)
    most = None if backend.on_gpu else 1
    with backend.device:
        yield from _attention(shape, most)
        yield from _matmul(shape, most, torch.bfloat16 if backend.on_gpu else torch.float16)


def _matmul(shape: ModelShape, most: int | None, dtype: torch.dtype) -> Iterator[dict]:
    from baton.backends.torch.triton_kernels import linear

    width, inner = shape.width, shape.inner
    sizes = {"qkv": (width + 2 * shape.kv_width, width), "o": (width, width)}
    sizes |= {"gate and up": (2 * inner, width), "down": (width, inner)}
    for tokens, tiles in list(TILES.items())[:most]:
        for name, (outputs, inputs) in sizes.items():
            x, block = torch.randn(tokens, inputs, dtype=dtype), Dense(torch.randn(outputs, inputs, dtype=dtype))
            if name == "gate and up":
                out = torch.empty(tokens, inner, dtype=dtype)
                run = partial(linear.gated_matmul, x, block, None, "silu", out)
            else:
                out = torch.empty(tokens, outputs)
                run = partial(linear.matmul, x, block, None, out, name != "qkv")
            settings = {tile: patch.object(linear, "TILES", (linear.Tile(*tile),)) for tile in tiles[:most]}
            yield _compare(f"matmul, {name}, {tokens} tokens", run, out, settings)


def _attention(shape: ModelShape, most: int | None) -> Iterator[dict]:
    from baton.backends.torch.triton_kernels import attention

    size = shape.width // shape.heads
    layer = Attend(Operation(), shape.heads, shape.kv_heads, size, size**-0.5)
    loads = [
        (1, 1, shape.long),
        (1, 1, shape.short),
        (max(shape.streams), 1, shape.short),
        (1, shape.short, shape.long),
    ]
    for streams, tokens, end in loads[:most]:
        pages = len(pages_of(end))
        spans = [Span([0] * tokens, end - tokens, pages_of(end, index * pages), 0) for index in range(streams)]
        layout = Layout(streams * tokens, LANES // (shape.heads // shape.kv_heads))
        cache = torch.randn(2, streams * pages * PAGE_TOKENS, shape.kv_heads, size, dtype=torch.float16)
        qkv, out = torch.randn(layout.rows, shape.width + 2 * shape.kv_width), torch.empty(layout.rows, shape.width)
        run = partial(attention.attend, qkv, layer, {}, rows_of(spans, layout, cache.device), cache, out)
        settings = {loop: patch.dict(attention.LOOPS, {False: attention.KeyLoop(*loop)}) for loop in KEY_LOOPS[:most]}
        yield _compare(f"attention, {streams} x {tokens} tokens up to {end}", run, out, settings)


def _compare(name: str, run: Callable[[], object], out: torch.Tensor, settings: dict) -> dict:
    from triton import OutOfResources

    def bits() -> torch.Tensor:
        out.zero_()
        run()
        return out.clone()

    expected, times, differing = bits(), {"present": _microseconds(run, out.device)}, []
    for setting, applied in settings.items():
        with applied:
            try:
                differing += [] if torch.equal(bits(), expected) else [str(setting)]
                times[str(setting)] = _microseconds(run, out.device)
            except OutOfResources:
                times[str(setting)] = None
    return {"name": name, "microseconds": times, "other_bits": differing}


def _microseconds(run: Callable[[], object], device: torch.device) -> float:
    """On a card, as a graph, so that Python's launch is not timed, and with the L2 cache emptied before each run."""
    if device.type == "cpu":
        return round(seconds(run, 1, device) * 1e6, 1)
    from triton.testing import do_bench

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return round(do_bench(graph.replay, warmup=5, rep=40, return_mode="median") * 1e3, 1)
