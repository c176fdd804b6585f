"""The kernels in plain PyTorch: the CPU device's path, and what the Triton kernels are tested against.

PyTorch picks its arithmetic by a tensor's shape. So anything but +, - and * is done a row at a time,
and matmul in tiles of one size, which keeps a row's bits apart from the rest of the batch.
"""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from baton.backends.base import PAGE_TOKENS
from baton.backends.ops import Activation, Attention
from baton.backends.torch.batch import Batch
from baton.backends.torch.weights import Block

_TILE_ROWS = 16
_OUTPUTS_AT_ONCE = 2048  # bounds how much of a quantized matrix is ever expanded
_HALF_MAX = torch.finfo(torch.float16).max


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor) -> None:
    for row, result in zip(x, out, strict=True):
        result[:] = _rms(row, weight, epsilon) if bias is None else _rms(row - row.mean(), weight, epsilon) + bias


def matmul(x: Tensor, block: Block, bias: Tensor | None, out: Tensor, accumulate: bool) -> None:
    tiles = torch.split(functional.pad(x.float(), (0, 0, 0, -len(x) % _TILE_ROWS)), _TILE_ROWS)
    for start in range(0, out.shape[1], _OUTPUTS_AT_ONCE):
        some = slice(start, start + _OUTPUTS_AT_ONCE)
        weights = block.rows(some)
        product = torch.cat([weights @ tile.T for tile in tiles], dim=1).T[: len(x)]
        if bias is not None:
            product = product + bias[some]
        out[:, some] = out[:, some] + product if accumulate else product


def activate(x: Tensor, function: Activation, gated: bool, out: Tensor) -> None:
    width = out.shape[1]
    for row, result in zip(x, out, strict=True):
        value = functional.silu(row[:width]) if function == "silu" else functional.gelu(row[:width], approximate="tanh")
        result[:] = value * row[width:] if gated else value


def attend(
    qkv: Tensor, attention: Attention, frequencies: Tensor | None, batch: Batch, cache: Tensor, out: Tensor
) -> None:
    _, _, kv_heads, head_size = cache.shape
    positions = batch.positions.tolist()
    queries = {}
    for row, slot in enumerate(batch.slots.tolist()):
        if slot >= 0:
            query, key, value = qkv[row].view(-1, head_size).tensor_split([attention.heads, attention.heads + kv_heads])
            if attention.query_norm is not None:
                query = _rms(query, cast(Tensor, attention.query_norm), attention.norm_epsilon)
            if attention.key_norm is not None:
                key = _rms(key, cast(Tensor, attention.key_norm), attention.norm_epsilon)
            if attention.rope is not None and frequencies is not None:
                query, key = (_turn(each, positions[row] * frequencies, attention.rope.gain) for each in (query, key))
            cache[:, slot] = torch.stack((key, value)).clamp(-_HALF_MAX, _HALF_MAX).half()
            queries[row] = query.view(kv_heads, -1, head_size) * attention.scale

    out.zero_()
    tiles = (batch.tile_starts.tolist(), batch.tile_sizes.tolist(), batch.tile_pages.tolist())
    for start, size, first_page in zip(*tiles, strict=True):
        known = torch.arange(positions[start] + size)
        slots = (
            batch.pages[first_page + known // PAGE_TOKENS] * PAGE_TOKENS + known % PAGE_TOKENS if size else known[:0]
        )
        keys, values = cache[:, slots].float().transpose(1, 2)
        for row in range(start, start + size):
            end = positions[row] + 1
            seen = slice(max(0, end - (attention.window or end)), end)
            weights = (queries[row] @ keys[:, seen].mT).softmax(dim=-1)
            out[row] = (weights @ values[:, seen]).flatten()


def _rms(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon) * weight


def _turn(heads: Tensor, angles: Tensor, gain: float) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    cos, sin = angles.cos() * gain, angles.sin() * gain
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)
