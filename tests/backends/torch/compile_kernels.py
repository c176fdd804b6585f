"""Compiles the Triton kernels for a GPU that need not be there.

    python -m tests.backends.torch.compile_kernels CAPABILITY

The real launchers run on tensors of real shapes, with only the launch itself left out.
Prints one JSON line a kernel.
"""

import contextlib
import io
import json
import re
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from baton.backends.ops import Attend, Operation, Rope
from baton.backends.step import Draw, Span
from baton.backends.torch import triton_kernels
from baton.backends.torch.batch import Layout
from baton.backends.torch.draws import DrawTables
from baton.backends.torch.weights import Dense, Packed
from baton.request.generation import Sampling
from tests.backends.torch.rows import rows_of


class AbsentGpu:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(function, grid):
    """The assembler's log is read, since the binary does not tell spills from the stack that sin and cos use."""

    def launch(*args, **options):
        with contextlib.redirect_stdout(io.StringIO()) as log:
            kernel = function.warmup(*args, grid=grid, **options)
        if not log.getvalue():  # this process has compiled it before
            return
        patterns = {"registers": r"Used (\d+) registers", "spills": r"(\d+) bytes spill stores"}
        facts = {name: max(map(int, re.findall(pattern, log.getvalue()))) for name, pattern in patterns.items()}
        facts["in_flight"] = max(map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", kernel.asm["ptx"])), default=0)
        products = sorted(set(re.findall(r"\b(wgmma\.mma_async|mma\.sync)", kernel.asm["ptx"])))
        print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared, "products": products, **facts}))

    return launch


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


def matmul(tokens, bits=None, run=32, dtype=torch.bfloat16, gated=False):
    block = Dense(empty(256, 4096, dtype=dtype))
    if bits:
        scales = empty(256, 4096 // run, dtype=torch.float16)
        block = Packed(bits, run, empty(256, 512 * bits, dtype=torch.uint8), scales, scales, None, None)
    x = empty(tokens, 4096, dtype=dtype)
    if gated:
        triton_kernels.gated_matmul(x, block, None, "silu", empty(tokens, 128, dtype=dtype))
    else:
        triton_kernels.matmul(x, block, empty(256), empty(tokens, 256), True)


def choose(tokens):
    draws = [Draw(Sampling(), 0, 0)]
    table = DrawTables(tokens, torch.device("cpu")).table([Span([0], 0, [0], 1, draws)], draws)
    triton_kernels.choose(empty(1, tokens), table, empty(1, dtype=torch.int64), empty(1, tokens, dtype=torch.int64))


def attend(heads, kv_heads, size, **extras):
    batch = rows_of([Span([0], 0, [0], 1)], Layout(1, 1), torch.device("cpu"))
    qkv, out = empty(1, (heads + 2 * kv_heads) * size), empty(1, heads * size, dtype=torch.bfloat16)
    cache = empty(2, 16, kv_heads, size, dtype=torch.float16)
    vectors = {"frequencies": empty(size // 2), "query_norm": empty(size), "key_norm": empty(size)}
    triton_kernels.attend(qkv, Attend(Operation(), heads, kv_heads, size, 0.1, **extras), vectors, batch, cache, out)


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGpu())
    triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True
    JITFunction.__getitem__ = compile_only
    half = empty(1, 4096, dtype=torch.bfloat16)
    triton_kernels.norm(empty(1, 4096), empty(4096), empty(4096), 1e-5, half)
    triton_kernels.activate(empty(1, 8192), "silu", True, half)
    attend(32, 8, 128, rope=Rope(np.ones(64, np.float32)), window=4096, norm_epsilon=1e-6)
    attend(32, 8, 128)
    attend(8, 4, 256)
    choose(128256)
    matmul(1, gated=True)
    matmul(2048, gated=True)
    matmul(1)
    matmul(2048)
    matmul(1, bits=4)
    matmul(64, bits=8, run=128)
