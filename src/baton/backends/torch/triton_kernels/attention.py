"""Paged attention, with one kernel and one tile shape for both prefill and decode.

Keys are read in blocks aligned to absolute positions. A block that a query cannot see multiplies its sums
by exactly one and adds exactly zero, so the other queries of its tile do not change its bits.
"""

# mypy: allow-untyped-decorators
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.ops import Attend
from baton.backends.torch import reference
from baton.backends.torch.batch import TILE_TOKENS, Batch
from baton.backends.torch.kernels import Vectors


def attend(qkv: Tensor, attention: Attend, vectors: Vectors, batch: Batch, cache: Tensor, out: Tensor) -> None:
    if not covers(attention):
        return reference.attend(qkv, attention, vectors, batch, cache, out)
    keys, values = cache
    heads, (_, kv_heads, head_size) = attention.heads, keys.shape
    padded = max(16, triton.next_power_of_2(head_size))
    queries = torch.empty_like(out, dtype=keys.dtype)
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "SIZE": head_size, "PADDED": padded}
    _prepare[(len(qkv), heads + kv_heads)](
        qkv,
        batch.positions,
        batch.slots,
        vectors.get("frequencies"),
        vectors.get("query_norm"),
        vectors.get("key_norm"),
        queries,
        keys,
        values,
        float(attention.rope.gain if attention.rope else 1),
        float(attention.norm_epsilon),
        **sizes,
        num_warps=1,
        enable_fp_fusion=False,
    )
    _attend[(len(batch.tile_starts), kv_heads, heads // kv_heads)](
        queries,
        keys,
        values,
        batch.positions,
        batch.tile_starts,
        batch.tile_sizes,
        batch.tile_pages,
        batch.pages,
        out,
        attention.scale * math.log2(math.e),
        **sizes,
        WINDOW=attention.window or 0,
        PAGE=PAGE_TOKENS,
        LANES=TILE_TOKENS,
        KEYS=64 if padded <= 128 else 32,
        num_warps=4,
        num_stages=3 if padded <= 128 else 2,
        enable_fp_fusion=False,
    )
    return None


def covers(layer: Attend) -> bool:
    """Any other layer runs on the plain kernel, which no graph can record."""
    plain = (
        layer.sinks is None and layer.value_norm is None and not (layer.soft_cap or layer.value_is_key or layer.shares)
    )
    return plain and (layer.rope is None or layer.rope.width == layer.head_size)


@triton.jit
def _prepare(
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    frequencies: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One query head of one row goes to `queries`, or one key head and its value head to the cache."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE
    position, slot = tl.load(positions + row), tl.load(slots + row).to(tl.int64)
    element = tl.arange(0, PADDED)
    inside = element < SIZE
    if head < HEADS:
        query = _turn(source, position, frequencies, query_norm, gain, epsilon, SIZE, PADDED)
        tl.store(queries + (row * HEADS + head) * SIZE + element, _half(query), mask=inside)
    elif slot >= 0:
        target = (slot * KV_HEADS + head - HEADS) * SIZE + element
        key = _turn(source, position, frequencies, key_norm, gain, epsilon, SIZE, PADDED)
        tl.store(keys + target, _half(key), mask=inside)
        tl.store(values + target, _half(tl.load(source + KV_HEADS * SIZE + element, mask=inside)), mask=inside)


@triton.jit
def _turn(
    source: tl.tensor,
    position: tl.tensor,
    frequencies: tl.tensor,
    norm: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """A head after its norm and RoPE, where it has them."""
    element = tl.arange(0, PADDED)
    inside = element < SIZE
    partner = (element + SIZE // 2) % SIZE
    own, other = tl.load(source + element, mask=inside, other=0.0), tl.load(source + partner)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(own * own) / SIZE + epsilon)
        own, other = own * factor * tl.load(norm + element % SIZE), other * factor * tl.load(norm + partner)
    if frequencies is not None:
        angle = position.to(tl.float32) * tl.load(frequencies + element % (SIZE // 2))
        own = (own * tl.cos(angle) + tl.where(element < SIZE // 2, -other, other) * tl.sin(angle)) * gain
    return own


@triton.jit
def _half(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL).to(tl.float16)


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    tile_starts: tl.tensor,
    tile_sizes: tl.tensor,
    tile_pages: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A lane is one token's one query head. A KV head's lanes are numbered token by token, and shared out."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head, first_lane = tl.program_id(0), tl.program_id(1), tl.program_id(2) * LANES
    lanes = tl.load(tile_sizes + tile) * GROUP
    if first_lane >= lanes:
        return
    first_row, table = tl.load(tile_starts + tile), pages + tl.load(tile_pages + tile)
    first_position = tl.load(positions + first_row)
    lane = tl.minimum(first_lane + tl.arange(0, LANES), lanes - 1)  # spare lanes repeat the last, and are not stored
    position = (first_position + lane // GROUP)[:, None]
    element = tl.arange(0, PADDED)[None, :]
    places = ((first_row + lane // GROUP).to(tl.int64) * HEADS + kv_head * GROUP + lane % GROUP)[:, None] * SIZE
    query = tl.load(queries + places + element, mask=element < SIZE, other=0.0)

    end = first_position + (tl.minimum(first_lane + LANES, lanes) - 1) // GROUP + 1
    begin = 0
    if WINDOW > 0:
        begin = tl.maximum(first_position + first_lane // GROUP - WINDOW + 1, 0)
    best = tl.full((LANES,), -1e30, tl.float32)  # finite, so that a block with nothing to see makes no NaN
    total = tl.zeros((LANES,), tl.float32)
    sums = tl.zeros((LANES, PADDED), tl.float32)
    for block in range(begin // KEYS, tl.cdiv(end, KEYS)):
        at = block * KEYS + tl.arange(0, KEYS)
        written = at < end  # the rest of a page may hold anything, NaN included
        slot = tl.load(table + at // PAGE, mask=written, other=0).to(tl.int64) * PAGE + at % PAGE
        cached = (slot * KV_HEADS + kv_head)[:, None] * SIZE + element
        readable = written[:, None] & (element < SIZE)
        key = tl.load(keys + cached, mask=readable, other=0.0)
        visible = at[None, :] <= position
        if WINDOW > 0:
            visible &= at[None, :] > position - WINDOW
        scores = tl.where(visible, tl.dot(query, tl.trans(key)) * scale, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, axis=1))
        weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        value = tl.load(values + cached, mask=readable, other=0.0)
        sums = tl.dot(weights.to(tl.float16), value, sums * fade[:, None])
        total = total * fade + tl.sum(weights, axis=1)
        best = new_best

    stored = (first_lane + tl.arange(0, LANES) < lanes)[:, None] & (element < SIZE)
    tl.store(out + places + element, (sums / total[:, None]).to(out.dtype.element_ty), mask=stored)
