"""Matmul for dense, 8-bit and 4-bit weights.

It computes weights @ x.T, so the tokens are the tensor-core instruction's free dimension: one token and
a thousand use the same kind of instruction, and each output is one chain of sums from the first input
to the last. The batch only chooses how many outputs a program takes.
"""

# mypy: allow-untyped-decorators
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from baton.backends.ops import Activation
from baton.backends.torch.triton_kernels.rowwise import activated
from baton.backends.torch.weights import Block, Packed


class Tile(NamedTuple):
    tokens: int
    outputs: int
    warps: int
    stages: int


# Each fits the 99 KB of shared memory that the smallest supported GPUs give a program.
TILES = (Tile(16, 64, 4, 8), Tile(64, 64, 4, 5), Tile(128, 128, 8, 3))
_STEP_BYTES = 128  # of a token's inputs, in one turn of the loop
_BAND = 8  # token tiles that run side by side, and so find each other's weights in the L2 cache


def matmul(x: Tensor, block: Block, bias: Tensor | None, out: Tensor, accumulate: bool) -> None:
    _launch(x, block, bias, out, accumulate, None)


def gated_matmul(x: Tensor, block: Block, bias: Tensor | None, function: Activation, out: Tensor) -> None:
    _launch(x, block, bias, out, False, function)


def _launch(x: Tensor, block: Block, bias: Tensor | None, out: Tensor, accumulate: bool, gate: str | None) -> None:
    packed = block if isinstance(block, Packed) else None
    if packed is not None and packed.sources is not None:
        x = functional.pad(x, (0, 1)).index_select(1, packed.sources)
    (tokens, inputs), outputs = x.shape, len(block.values)
    tile = next((tile for tile in TILES if tokens <= tile.tokens), TILES[-1])
    wide = torch.float32 in (x.dtype, block.values.dtype)
    _matmul[(triton.cdiv(tokens, tile.tokens) * triton.cdiv(outputs, tile.outputs),)](
        x,
        block.values,
        packed.scales if packed else None,
        packed.zeros if packed else None,
        bias,
        out,
        tokens,
        INPUTS=inputs,
        OUTPUTS=outputs,
        OUT_STRIDE=out.stride(0),
        BITS=packed.bits if packed else 0,
        RUN=packed.run if packed else 0,
        ACCUMULATE=accumulate,
        GATE=gate,
        TILE_TOKENS=tile.tokens,
        TILE_OUTPUTS=tile.outputs,
        STEP=_STEP_BYTES // (4 if wide else 2),
        BAND=_BAND,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    GATE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    band_programs = BAND * tl.cdiv(OUTPUTS, TILE_OUTPUTS)
    band_start, place = tl.program_id(0) // band_programs * BAND, tl.program_id(0) % band_programs
    band_size = tl.minimum(tl.cdiv(tokens, TILE_TOKENS) - band_start, BAND)
    token = (band_start + place % band_size) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    output = place // band_size * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    # Lanes beyond an edge read the last row again, and are not stored.
    x_rows = x + tl.minimum(token, tokens - 1).to(tl.int64)[:, None] * INPUTS
    rows = tl.minimum(output, OUTPUTS - 1).to(tl.int64)[:, None]
    if GATE is not None:  # each row of the first half is followed by its partner in the second
        rows = rows // 2 + rows % 2 * (OUTPUTS // 2)

    sums = tl.zeros((TILE_OUTPUTS, TILE_TOKENS), tl.float32)
    for step in range((INPUTS + STEP - 1) // STEP):
        if BITS == 0:
            weights = _load(values + rows * INPUTS, step * STEP, STEP, INPUTS)
        else:
            weights = _dequantize(values, scales, zeros, rows, step, INPUTS, BITS, RUN, TILE_OUTPUTS, STEP)
        inputs = _load(x_rows, step * STEP, STEP, INPUTS)
        sums = tl.dot(weights.to(inputs.dtype), tl.trans(inputs), sums, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + rows)
    if GATE is not None:
        gate, up = tl.split(tl.reshape(tl.trans(sums), (TILE_TOKENS, TILE_OUTPUTS // 2, 2)))
        pair = place // band_size * (TILE_OUTPUTS // 2) + tl.arange(0, TILE_OUTPUTS // 2)[None, :]
        targets = out + token.to(tl.int64)[:, None] * OUT_STRIDE + pair
        inside = (token < tokens)[:, None] & (pair < OUTPUTS // 2)
        tl.store(targets, (activated(gate, GATE) * up).to(out.dtype.element_ty), mask=inside)
    else:
        targets = out + token.to(tl.int64)[None, :] * OUT_STRIDE + output[:, None]
        inside = (token < tokens)[None, :] & (output < OUTPUTS)[:, None]
        if ACCUMULATE:
            sums += tl.load(targets, mask=inside)
        tl.store(targets, sums, mask=inside)


@triton.jit
def _load(rows: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """COUNT columns of each row, with zeros beyond its end."""
    columns = start + tl.arange(0, COUNT)[None, :]
    if WIDTH % COUNT == 0:  # noqa: SIM108
        loaded = tl.load(rows + columns)
    else:
        loaded = tl.load(rows + columns, mask=columns < WIDTH, other=0)
    return loaded


@triton.jit
def _dequantize(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    ROW_BYTES: tl.constexpr = INPUTS * BITS // 8
    STEP_BYTES: tl.constexpr = STEP * BITS // 8
    ROW_RUNS: tl.constexpr = INPUTS // RUN
    STEP_RUNS: tl.constexpr = (STEP + RUN - 1) // RUN
    levels = _load(values + rows * ROW_BYTES, step * STEP_BYTES, STEP_BYTES, ROW_BYTES)
    if BITS == 4:
        levels = tl.interleave(levels & 15, levels >> 4)
    scale = _load(scales + rows * ROW_RUNS, step * STEP // RUN, STEP_RUNS, ROW_RUNS).to(tl.float32)
    zero = _load(zeros + rows * ROW_RUNS, step * STEP // RUN, STEP_RUNS, ROW_RUNS).to(tl.float32)
    runs = tl.reshape(levels, (ROWS, STEP_RUNS, STEP // STEP_RUNS)).to(tl.float32)
    return tl.reshape((runs - zero[:, :, None]) * scale[:, :, None], (ROWS, STEP))
