"""The kernels in plain PyTorch: the CPU device's path, and what the Triton kernels are tested against.

PyTorch picks its arithmetic by a tensor's shape. So anything but +, - and * is done a row at a time,
and matmul in tiles of one size, which keeps a row's bits apart from the rest of the batch.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.ops import Activation, Attend
from baton.backends.torch.batch import StepRows
from baton.backends.torch.draws import LARGE, ONE, DrawTable, Setting
from baton.backends.torch.kernels import Vectors
from baton.backends.torch.weights import Block

_TILE_ROWS = 16
_OUTPUTS_AT_ONCE = 2048  # bounds how much of a quantized matrix is ever expanded
_HALF_MAX = torch.finfo(torch.float16).max
_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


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


def gated_matmul(x: Tensor, block: Block, bias: Tensor | None, function: Activation, out: Tensor) -> None:
    matmul(x, block, bias, both := x.new_empty((len(x), len(block.values)), dtype=torch.float32), accumulate=False)
    activate(both, function, True, out)


def activate(x: Tensor, function: Activation, gated: bool, out: Tensor) -> None:
    width = out.shape[1]
    for row, result in zip(x, out, strict=True):
        value = _FUNCTIONS[function](row[:width])
        result[:] = value * row[width:] if gated else value


def attend(x: Tensor, layer: Attend, vectors: Vectors, batch: StepRows, cache: Tensor, out: Tensor) -> None:
    positions = batch.positions.tolist()
    queries = {}
    for row, slot in enumerate(batch.slots.tolist()):
        if slot >= 0:
            queries[row], key_and_value = _prepare(x[row], layer, vectors, positions[row])
            if key_and_value is not None:
                cache[:, slot] = key_and_value

    out.zero_()
    tiles = torch.stack((batch.tile_starts, batch.tile_sizes, batch.tile_pages, batch.tile_splits), dim=1)
    for start, size, first_page, split in tiles[: int(batch.tile_count)].tolist():
        if split:  # here, a row's first tile does it all
            continue
        first = max(0, positions[start] + 1 - layer.window) if layer.window else 0
        known = torch.arange(first, positions[start] + size, device=x.device)
        slots = batch.pages[first_page + known // PAGE_TOKENS] * PAGE_TOKENS + known % PAGE_TOKENS
        stored = cache[:, slots].float().transpose(1, 2)
        for row in range(start, start + size):
            end = positions[row] + 1 - first
            out[row] = _mix(queries[row], stored[:, :, max(0, end - (layer.window or end)) : end], layer, vectors)


def attend_text(x: Tensor, layer: Attend, vectors: Vectors, out: Tensor) -> None:
    """An encoder's attention over one whole text."""
    queries, pairs = zip(*(_prepare(row, layer, vectors, at) for at, row in enumerate(x)), strict=True)
    stored = torch.stack(pairs, dim=2).float()
    for query, result in zip(queries, out, strict=True):
        result[:] = _mix(query, stored, layer, vectors)


def choose(logits: Tensor, table: DrawTable, chosen: Tensor, weights: Tensor | None) -> None:
    finite = logits.isfinite().all(dim=1).tolist()
    for row, settings in enumerate(table.settings.tolist()):
        token = int(settings[Setting.GIVEN]) if finite[row] else -1
        if finite[row] and token < 0:
            scores = _scores(logits[row, : table.counts.shape[1]], table, settings)
            best, first = scores.max(dim=0)  # the first of equals
            token = int(first) if best > -math.inf else -1
            if token >= 0 and settings[Setting.TEMPERATURE]:
                reached = (kept := _kept_weights(scores, best, settings)).cumsum(dim=0)
                total = int(reached[-1])
                token = int((reached <= min(int(settings[Setting.UNIFORM] * total), total - 1)).sum())
                if weights is not None:
                    weights[row] = kept
        chosen[row] = token


def _scores(scores: Tensor, table: DrawTable, settings: list[float]) -> Tensor:
    """After penalties, bias and mask."""
    if (seat := int(settings[Setting.SEAT])) >= 0:
        counts, repetition = table.counts[seat], settings[Setting.REPETITION]
        scores = torch.where(counts > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
        scores -= (counts > 1) * (settings[Setting.PRESENCE] + settings[Setting.FREQUENCY] * (counts >> 1).float())
        scores = (scores + table.biases[seat] if settings[Setting.BIASED] else scores).clamp(-LARGE, LARGE)
    if (mask := int(settings[Setting.MASK])) >= 0:
        bits = table.masks[mask, :, None] >> torch.arange(32, dtype=torch.int32, device=scores.device)
        scores = scores.masked_fill((bits.flatten()[: len(scores)] & 1) == 0, -math.inf)
    return scores


def _kept_weights(scores: Tensor, best: Tensor, settings: list[float]) -> Tensor:
    """top_k, then top_p of what that leaves, then min_p. The likeliest token always stays."""
    weights = (((scores - best) / settings[Setting.TEMPERATURE]).exp() * ONE).long()
    top_k, top_p = int(settings[Setting.TOP_K]), settings[Setting.TOP_P]
    if top_k or top_p < 1:
        order = scores.argsort(descending=True, stable=True)
        reached = weights[order[: top_k or None]].cumsum(dim=0)
        enough = max(math.ceil(top_p * int(reached[-1])), 1) if top_p < 1 else int(reached[-1])
        weights[order[int((reached < enough).sum()) + 1 :]] = 0
    return weights.masked_fill_(weights < int(settings[Setting.MIN_P] * ONE), 0)


def _prepare(row: Tensor, layer: Attend, vectors: Vectors, position: int) -> tuple[Tensor, Tensor | None]:
    """Queries by KV head, and unless they are another layer's, the keys and values to store."""
    query, key, value = row.view(-1, layer.head_size).tensor_split([layer.heads, layer.heads + layer.kv_heads])

    def finished(heads: Tensor, norm: str) -> Tensor:
        if norm in vectors:
            heads = _rms(heads, vectors[norm], layer.norm_epsilon)
        if layer.rope and norm != "value_norm":
            heads = _turn(heads, position * vectors["frequencies"], layer.rope.gain)
        return heads

    query = finished(query, "query_norm").view(layer.kv_heads, -1, layer.head_size) * layer.scale
    if layer.shares:
        return query, None
    pair = finished(key, "key_norm"), finished(key if layer.value_is_key else value, "value_norm")
    return query, torch.stack(pair).clamp(-_HALF_MAX, _HALF_MAX).half()


def _mix(query: Tensor, stored: Tensor, layer: Attend, vectors: Vectors) -> Tensor:
    keys, values = stored[0], stored[1]
    scores = query @ keys.mT
    if layer.soft_cap:
        scores = (scores / layer.soft_cap).tanh() * layer.soft_cap
    if "sinks" in vectors:
        scores = torch.cat((scores, vectors["sinks"].view(layer.kv_heads, -1, 1)), dim=-1)
    return (scores.softmax(dim=-1)[..., : keys.shape[1]] @ values).flatten()


def _rms(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon) * weight


def _turn(heads: Tensor, angles: Tensor, gain: float) -> Tensor:
    first, second, rest = heads.tensor_split([len(angles), 2 * len(angles)], dim=-1)
    cos, sin = angles.cos() * gain, angles.sin() * gain
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=-1)
