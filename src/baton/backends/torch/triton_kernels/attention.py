"""Paged attention, with one kernel and one tile shape for both prefill and decode.

Keys are read in blocks aligned to absolute positions. A block that a query cannot see multiplies its sums
by exactly one and adds exactly zero, so the other queries of its tile do not change its bits. Each split of
SPLIT_TOKENS positions is summed from zero, and the splits are folded from first to last, whether one program
computes them all or each has its own.
"""

# mypy: allow-untyped-decorators
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.ops import Attend
from baton.backends.torch import reference
from baton.backends.torch.batch import FULL_TILES, LANES, SPARE_PARTS, SPLIT_TOKENS, StepRows
from baton.backends.torch.kernels import Vectors, has_triton_kernel


class KeyLoop(NamedTuple):
    keys: int  # in one turn. This decides bits
    stages: int


LOOPS = {False: KeyLoop(64, 3), True: KeyLoop(32, 3)}  # by whether a head has more than _VALUES elements
_VALUES = 128  # of a head, that one program sums. More would not fit its registers
_NOTHING = tl.constexpr(-1e30)  # the best score so far. It is finite, so that a block with nothing to see makes no NaN


def attend(qkv: Tensor, attention: Attend, vectors: Vectors, batch: StepRows, cache: Tensor, out: Tensor) -> None:
    if not has_triton_kernel(attention):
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
    # By KV head first, so that a tile's lanes lie side by side. An address for each lane would spill registers.
    parts = len(qkv) + SPARE_PARTS
    sums = qkv.new_empty((kv_heads, parts, heads // kv_heads, padded), dtype=torch.float32)
    bests, totals = sums.new_empty(sums.shape[:3]), sums.new_empty(sums.shape[:3])
    loop = LOOPS[padded > _VALUES]
    _attend[(kv_heads * triton.cdiv(padded, _VALUES), len(qkv) + FULL_TILES)](
        queries,
        keys,
        values,
        batch.positions,
        batch.folded,
        batch.parts,
        batch.tile_starts,
        batch.tile_sizes,
        batch.tile_pages,
        batch.tile_splits,
        batch.tile_count,
        batch.pages,
        bests,
        totals,
        sums,
        parts,
        attention.scale * math.log2(math.e),
        **sizes,
        VALUES=min(padded, _VALUES),
        WINDOW=attention.window or 0,
        PAGE=PAGE_TOKENS,
        SPLIT=SPLIT_TOKENS,
        LANES=LANES,
        KEYS=loop.keys,
        num_warps=4,
        num_stages=loop.stages,
        enable_fp_fusion=False,
    )
    _finish[(len(qkv), triton.cdiv(heads, 4))](
        batch.positions,
        batch.slots,
        batch.folded,
        batch.parts,
        batch.strides,
        bests,
        totals,
        sums,
        parts,
        out,
        **sizes,
        SPLIT=SPLIT_TOKENS,
        AT_ONCE=4,
        enable_fp_fusion=False,
    )
    return None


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
        value = tl.load(source + KV_HEADS * SIZE + element, mask=inside, other=0.0)
        # Earlier rows give this value a weight of zero, and 0 * NaN is NaN. In a key, a NaN reaches only later rows.
        broken = value != value
        tl.store(keys + target, _half(tl.where(broken, value, key)), mask=inside)
        tl.store(values + target, _half(tl.where(broken, 0.0, value)), mask=inside)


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


@triton.jit(do_not_specialize=["part_count"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    folded: tl.tensor,
    parts: tl.tensor,
    tile_starts: tl.tensor,
    tile_sizes: tl.tensor,
    tile_pages: tl.tensor,
    tile_splits: tl.tensor,
    tile_count: tl.tensor,
    pages: tl.tensor,
    part_bests: tl.tensor,
    part_totals: tl.tensor,
    part_sums: tl.tensor,
    part_count: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUES: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    SPLIT: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Fills the parts of some tiles, for one KV head. Its lanes are numbered token by token."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    element = tl.arange(0, PADDED)[None, :]
    summed = tl.program_id(0) // KV_HEADS * VALUES + tl.arange(0, VALUES)[None, :]
    for tile in range(tl.program_id(1), tl.load(tile_count), tl.num_programs(1)):
        first_row, size = tl.load(tile_starts + tile), tl.load(tile_sizes + tile)
        table, first_split = pages + tl.load(tile_pages + tile), tl.load(tile_splits + tile)
        first_position = tl.load(positions + first_row)
        lane = tl.minimum(tl.arange(0, LANES), size * GROUP - 1)  # spare lanes repeat the last, and are not stored
        row, head = first_row + lane // GROUP, kv_head * GROUP + lane % GROUP
        position = (first_position + lane // GROUP)[:, None]
        query = tl.load(queries + (row * HEADS + head)[:, None] * SIZE + element, mask=element < SIZE, other=0.0)
        part = tl.where(first_split == 0, first_row, tl.load(parts + first_row) + first_split * size)
        place = (kv_head * part_count + part) * GROUP
        stored = tl.arange(0, LANES) < size * GROUP

        begin = first_split * SPLIT
        if WINDOW > 0:
            begin = tl.maximum(begin, first_position - WINDOW + 1)
        last_split = tl.where(first_split == 0, tl.load(folded + first_row) - 1, first_split)
        end = tl.minimum(first_position + size, (last_split + 1) * SPLIT)
        tile_best, tile_total = tl.full((LANES,), _NOTHING, tl.float32), tl.zeros((LANES,), tl.float32)
        tile_sums = tl.zeros((LANES, VALUES), tl.float32)
        for split in range(begin // SPLIT, tl.cdiv(end, SPLIT)):
            first_key, stop = tl.maximum(split * SPLIT, begin // KEYS * KEYS), tl.minimum((split + 1) * SPLIT, end)
            best, total = tl.full((LANES,), _NOTHING, tl.float32), tl.zeros((LANES,), tl.float32)
            sums = tl.zeros((LANES, VALUES), tl.float32)
            # A turn reads the next one's pages. If it read its own, no stage would be left to prefetch keys and values.
            page = _pages(table, first_key, stop, PAGE, KEYS)
            for start in range(first_key, stop, KEYS):
                at = start + tl.arange(0, KEYS)
                written = ((at >= begin) & (at < stop))[:, None]  # any other slot may hold anything, NaN included
                within = (tl.arange(0, KEYS) % PAGE * KV_HEADS + kv_head) * SIZE
                cached = (page.to(tl.int64) * (PAGE * KV_HEADS * SIZE) + within)[:, None]
                page = _pages(table, start + KEYS, stop, PAGE, KEYS)
                key = tl.load(keys + cached + element, mask=written & (element < SIZE), other=0.0)
                value = tl.load(values + cached + summed, mask=written & (summed < SIZE), other=0.0)
                visible = at[None, :] <= position
                if WINDOW > 0:
                    visible &= at[None, :] > position - WINDOW
                scores = tl.where(visible, tl.dot(query, tl.trans(key)) * scale, float("-inf"))
                new_best = tl.maximum(best, tl.max(scores, axis=1))
                weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
                sums = tl.dot(weights.to(tl.float16), value, sums * fade[:, None])
                total = total * fade + tl.sum(weights, axis=1)
                best = new_best
            tile_best, tile_total, tile_sums = _fold(tile_best, tile_total, tile_sums, best, total, sums)
        targets = part_sums + place * PADDED + (tl.arange(0, LANES)[:, None] * PADDED + summed)
        tl.store(targets, tile_sums, mask=stored[:, None])
        tl.store(part_bests + place + tl.arange(0, LANES), tile_best, mask=stored)
        tl.store(part_totals + place + tl.arange(0, LANES), tile_total, mask=stored)


@triton.jit
def _pages(table: tl.tensor, start: tl.tensor, stop: tl.tensor, PAGE: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    page = tl.arange(0, KEYS) // PAGE
    return tl.load(table + start // PAGE + page, mask=page * PAGE < stop - start, other=0)


@triton.jit
def _fold(
    best: tl.tensor, total: tl.tensor, sums: tl.tensor, its_best: tl.tensor, its_total: tl.tensor, its_sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a split to those before it. Where either has seen nothing, the other comes out as it was."""
    new_best = tl.maximum(best, its_best)
    fade, its_fade = tl.exp2(best - new_best), tl.exp2(its_best - new_best)
    return new_best, total * fade + its_total * its_fade, sums * fade[:, None] + its_sums * its_fade[:, None]


@triton.jit(do_not_specialize=["part_count"])
def _finish(
    positions: tl.tensor,
    slots: tl.tensor,
    folded: tl.tensor,
    parts: tl.tensor,
    strides: tl.tensor,
    part_bests: tl.tensor,
    part_totals: tl.tensor,
    part_sums: tl.tensor,
    part_count: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLIT: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Folds the parts of a few heads of one row. A padding row has none, and gets zeros."""
    row, wanted = tl.program_id(0), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    head, element = tl.minimum(wanted, HEADS - 1), tl.arange(0, PADDED)[None, :]
    GROUP: tl.constexpr = HEADS // KV_HEADS
    within = head // GROUP * part_count * GROUP + head % GROUP
    real, own = head < tl.where(tl.load(slots + row) >= 0, HEADS, 0), within + row * GROUP
    best, total = tl.load(part_bests + own, mask=real, other=0.0), tl.load(part_totals + own, mask=real, other=1.0)
    sums = tl.load(part_sums + own[:, None] * PADDED + element, mask=real[:, None], other=0.0)
    first_part, stride = tl.load(parts + row), tl.load(strides + row)
    for split in tl.range(tl.load(folded + row), tl.load(positions + row) // SPLIT + 1, num_stages=4):
        place = within + (first_part + split * stride) * GROUP
        its_sums = tl.load(part_sums + place[:, None] * PADDED + element)
        best, total, sums = _fold(
            best, total, sums, tl.load(part_bests + place), tl.load(part_totals + place), its_sums
        )
    inside = (wanted < HEADS)[:, None] & (element < SIZE)
    targets = out + (row * HEADS + head)[:, None] * SIZE + element
    tl.store(targets, (sums / total[:, None]).to(out.dtype.element_ty), mask=inside)
