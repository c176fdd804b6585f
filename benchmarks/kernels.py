"""Time each CPU kernel alone, as a share of this machine's roofline (x86-64 with AVX2).

    python benchmarks/kernels.py [--hidden 576 --inner 1536 --heads 9 --kv-heads 3 --head-size 64]

A kernel's roofline is the longer of two times: reading its bytes, and doing its multiply-adds.
"""

import argparse
import json
import subprocess
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from baton.backends.base import PAGE_TOKENS, Quantize, Span
from baton.backends.cpu import CpuBackend
from baton.backends.host import usable_threads
from baton.backends.ops import Attention, KVShape, Network, Ops, Tensor

LAYERS = 30


class Timing(NamedTuple):
    name: str
    seconds: float
    bytes: int
    products: int
    arithmetic: str


def measure_roofline() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder) / "roofline", Path(__file__).with_name("roofline.cpp")
        subprocess.run(["c++", "-std=c++20", "-O2", "-mavx2", "-mfma", "-pthread", source, "-o", program], check=True)
        return dict(json.loads(subprocess.check_output([program, str(usable_threads())])))


def noise(*shape: int) -> Any:
    return (np.random.default_rng(0).standard_normal(shape, np.float32) / 50).astype(ml_dtypes.bfloat16)


def best_time(
    backend: CpuBackend, width: int, layer: Callable[[Ops, Tensor, int], object], shape: KVShape, spans: list[Span]
) -> float:
    """Of `LAYERS` calls of `layer` on one input."""
    table = backend.table(noise(1, width), exact=True)

    def forward(ops: Ops) -> Tensor:
        x = ops.embed(table)
        for index in range(LAYERS):
            layer(ops, x, index)
        return x

    cache = backend.kv_cache(shape, pages := max(max(span.pages) for span in spans) + 1)
    slots = np.arange(pages * PAGE_TOKENS, dtype=np.int32)
    cache.write(slots, np.tile(noise(1, shape.token_bytes // 2).astype(np.float16).view(np.uint16), (len(slots), 1)))
    executor = backend.executor(Network(forward, table, shape, 1, 1 << 20), cache, 1)
    return min(timeit.repeat(lambda: executor.logits(spans), number=1, repeat=3 if len(spans[0].tokens) > 99 else 20))


def spans_of(sequences: int, start: int, tokens: int) -> list[Span]:
    pages = -(-(start + tokens) // PAGE_TOKENS)
    return [Span([0] * tokens, start, list(range(n * pages, (n + 1) * pages)), tokens) for n in range(sequences)]


def time_matmul(args: argparse.Namespace, quantize: Quantize) -> Iterator[Timing]:
    backend, weight = CpuBackend(quantize), noise(4 * args.inner, args.hidden)
    matrices: list[Any] = [backend.matrix([weight]) for _ in range(LAYERS)]
    size = sum(matrix.bytes for matrix in matrices)
    for tokens in (1, 16, 256):
        spans = spans_of(1, 0, tokens)
        seconds = best_time(backend, args.hidden, lambda ops, x, i: ops.linear(x, matrices[i]), KVShape(1, 1, 2), spans)
        yield Timing(f"matmul {quantize}, {tokens} tokens", seconds, size, LAYERS * weight.size * tokens, quantize)


def time_attention(args: argparse.Namespace) -> Iterator[Timing]:
    shape, width = KVShape(LAYERS, args.kv_heads, args.head_size), (args.heads + 2 * args.kv_heads) * args.head_size
    for sequences, start, tokens in ((1, 4096, 1), (16, 256, 1), (1, 1024, 256)):
        spans = spans_of(sequences, start, tokens)
        seconds = best_time(
            CpuBackend(), width, lambda ops, x, i: ops.attend(x, Attention(i, args.heads, 1)), shape, spans
        )
        pairs = sequences * tokens * (2 * start + tokens + 1) // 2
        products = LAYERS * pairs * args.heads * args.head_size * 2
        size = sequences * (start + tokens) * shape.token_bytes
        yield Timing(f"attention, {sequences} x {tokens} tokens at {start}", seconds, size, products, "none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"hidden": 576, "inner": 1536, "heads": 9, "kv-heads": 3, "head-size": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args, limits = parser.parse_args(), measure_roofline()
    print("Roofline in GB/s and GMAC/s:", {name: round(rate / 1e9, 1) for name, rate in limits.items()})
    print("| kernel | GB/s | GMAC/s | share of the roofline |\n|---|---|---|---|")
    for timings in (*(time_matmul(args, mode) for mode in ("none", "int8", "int4")), time_attention(args)):
        for name, seconds, size, products, arithmetic in timings:
            share = max(size / limits["memory"], products / limits[arithmetic]) / seconds
            print(f"| {name} | {size / seconds / 1e9:.1f} | {products / seconds / 1e9:.0f} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()
