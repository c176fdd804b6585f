"""Time each CPU kernel alone, as a share of this machine's roofline (x86-64).

    python -m benchmarks.kernels [FORMAT ...] [--hidden 2048 --inner 8192 --heads 32 --kv-heads 32 --head-size 64]

A kernel's roofline is the longer of two times: reading its bytes, and doing its multiply-adds, as floats or
with 8 bits, in vector registers. AMX can pass it. A format is bfloat16, int8, int4, one of GGUF's, or attention.
"""

import argparse
import json
import subprocess
import tempfile
import timeit
from collections.abc import Iterator
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from baton.backends import ops
from baton.backends.cpu import CpuBackend, _core
from baton.backends.cpu.matrices import BITS
from baton.backends.cpu.packing import instruction_set, pack
from baton.backends.host import usable_threads
from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.network import Network
from baton.backends.step import Span
from baton.checkpoints.weights import NATIVE_TYPES
from tests.support.blocks import random_blocks

LAYERS = 8
COLD_BYTES = 800 << 20  # more than a processor's caches hold


class Timing(NamedTuple):
    name: str
    seconds: float
    bytes: int
    products: int
    arithmetic: str


def measure_roofline() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder) / "roofline", Path(__file__).with_name("roofline.cpp")
        flags = ["-mavx512vnni"] if instruction_set() in ("avx512", "amx") else ["-mavx2", "-mfma"]
        subprocess.run(["c++", "-std=c++20", "-O2", *flags, "-pthread", source, "-o", program], check=True)
        return dict(json.loads(subprocess.check_output([program, str(usable_threads())])))


def noise(*shape: int) -> Any:
    return (np.random.default_rng(0).standard_normal(shape, np.float32) / 50).astype(ml_dtypes.bfloat16)


def time_matmul(args: argparse.Namespace, name: str) -> Iterator[Timing]:
    machine, rows, columns = _core.Machine(instruction_set(), usable_threads()), args.inner, args.hidden
    weight = random_blocks(name, rows, columns) if name in NATIVE_TYPES else noise(rows, columns)
    (part,) = pack(machine, [weight], BITS.get(name))
    count = COLD_BYTES // part.data.nbytes + 1
    copies = np.empty(count * part.data.nbytes + 64, np.uint8)  # numpy asks for huge pages, as the core does
    copies = copies[-copies.ctypes.data % 64 :][: count * part.data.nbytes].reshape(count, -1)
    copies[:] = part.data
    matrices = [_core.Matrix([_core.Panels(machine, part.format, rows, columns, [], copy)], None) for copy in copies]
    for tokens in (1, 16, 256):
        x, out = noise(tokens, columns).astype(np.float32), np.empty((tokens, rows), np.float32)
        some = matrices[: 2 if tokens > 16 else count]

        def run(some=some, x=x, out=out) -> None:
            for matrix in some:
                matrix.multiply(machine, x, out)

        seconds = min(timeit.repeat(run, number=1, repeat=6)) / len(some)
        arithmetic = "float" if name == "bfloat16" else "8-bit"
        yield Timing(f"matmul {name}, {tokens} tokens", seconds, part.data.nbytes, rows * columns * tokens, arithmetic)


def time_attention(args: argparse.Namespace) -> Iterator[Timing]:
    backend, width = CpuBackend(), (args.heads + 2 * args.kv_heads) * args.head_size
    x = ops.Embed(backend.table(noise(1, width), exact=True))
    layers = [ops.Attend(x, args.heads, args.kv_heads, args.head_size, 1) for _ in range(LAYERS)]
    network = Network(reduce(ops.Add, layers), None, 1 << 20)
    for sequences, start, tokens in ((1, 4096, 1), (16, 256, 1), (1, 1024, 256)):
        pages = -(-(start + tokens) // PAGE_TOKENS)
        spans = [Span([0] * tokens, start, list(range(n * pages, (n + 1) * pages)), tokens) for n in range(sequences)]
        cache = backend.cache(network.cache_shape, sequences * pages)
        row = noise(1, cache.token_bytes // 2).astype(np.float16).view(np.uint8)
        cache.write(range(sequences * pages), 0, np.tile(row, (sequences * pages * PAGE_TOKENS, 1)))
        run = partial(backend.executor(network, cache, 1).logits, spans)
        seconds = min(timeit.repeat(run, number=1, repeat=3 if tokens > 1 else 20))
        pairs = sequences * tokens * (2 * start + tokens + 1) // 2
        products = LAYERS * pairs * args.heads * args.head_size * 2
        size = sequences * (start + tokens) * cache.token_bytes
        yield Timing(f"attention, {sequences} x {tokens} tokens at {start}", seconds, size, products, "float")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("formats", nargs="*", default=["bfloat16", "int8", "int4", "Q4_K", "Q6_K", "attention"])
    for name, default in {"hidden": 2048, "inner": 8192, "heads": 32, "kv-heads": 32, "head-size": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args, limits = parser.parse_args(), measure_roofline()
    print("Roofline in GB/s and GMAC/s:", {name: round(rate / 1e9, 1) for name, rate in limits.items()})
    print("| kernel | GB/s | GMAC/s | share of the roofline |\n|---|---|---|---|")
    for format in args.formats:
        timings = time_attention(args) if format == "attention" else time_matmul(args, format)
        for name, seconds, size, products, arithmetic in timings:
            share = max(size / limits["memory"], products / limits[arithmetic]) / seconds
            print(f"| {name} | {size / seconds / 1e9:.1f} | {products / seconds / 1e9:.0f} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()
