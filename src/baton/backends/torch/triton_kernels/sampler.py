"""The whole sampler as one kernel, with a program for each row, and no sort.

A token's key is its score's rank among floats, and then its id, lowest first. top_k and top_p each keep the keys from
some floor up, which bisection finds.
"""

# mypy: allow-untyped-decorators
import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch import draws
from baton.backends.torch.draws import DrawTable, Setting

_ONE, _LARGE, _COLUMNS = tl.constexpr(draws.ONE), tl.constexpr(draws.LARGE), tl.constexpr(len(Setting))
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _REPETITION, _PRESENCE, _FREQUENCY, _BIASED, _SEAT, _MASK, _GIVEN, _UNIFORM = (
    tl.constexpr(column.value) for column in Setting
)
_ID_BITS = tl.constexpr(24)
_LAST_ID = tl.constexpr(2**24 - 1)
BLOCK = 4096


def choose(logits: Tensor, table: DrawTable, chosen: Tensor, weights: Tensor | None) -> None:
    (rows, width), tokens = logits.shape, table.counts.shape[1]
    _choose[(rows,)](
        logits,
        table.settings,
        table.counts,
        table.biases,
        table.masks,
        logits.new_empty((rows, tokens), dtype=torch.float32),
        chosen,
        weights,
        WIDTH=width,
        TOKENS=tokens,
        BLOCK=BLOCK,
        num_warps=16,
        enable_fp_fusion=False,
    )


@triton.jit
def _choose(
    logits: tl.tensor,
    settings: tl.tensor,
    counts: tl.tensor,
    biases: tl.tensor,
    masks: tl.tensor,
    scores: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    settings, scores = settings + row * _COLUMNS, scores + row * TOKENS
    if weights is not None:
        weights += row * TOKENS
    top, best, finite = _score(logits + row * WIDTH, settings, counts, biases, masks, scores, WIDTH, TOKENS, BLOCK)
    tl.debug_barrier()  # other threads read the scores
    token = tl.where(best > float("-inf"), _LAST_ID - (top & _LAST_ID), -1)
    given, temperature = tl.load(settings + _GIVEN).to(tl.int64), tl.load(settings + _TEMPERATURE).to(tl.float32)
    if finite & (given < 0) & (token >= 0) & (temperature > 0):
        floor = _key(best - 30 * temperature, _LAST_ID)  # all below have no weight, since exp(-30) * ONE < 1
        top_k, top_p = tl.load(settings + _TOP_K).to(tl.int64), tl.load(settings + _TOP_P)
        if top_k > 0:
            floor = _raise_floor(scores, best, temperature, floor, top, top_k, False, TOKENS, BLOCK)
        if top_p < 1:
            whole = _total(scores, best, temperature, floor, 0, None, TOKENS, BLOCK)
            enough = tl.maximum(tl.ceil(top_p * whole.to(tl.float64)).to(tl.int64), 1)
            floor = _raise_floor(scores, best, temperature, floor, top, enough, True, TOKENS, BLOCK)
        least = (tl.load(settings + _MIN_P) * _ONE).to(tl.int64)
        total = _total(scores, best, temperature, floor, least, weights, TOKENS, BLOCK)
        left = tl.minimum((tl.load(settings + _UNIFORM) * total.to(tl.float64)).to(tl.int64), total - 1)
        start = tl.zeros((), tl.int32)
        while (left >= 0) & (start < TOKENS):
            kept = _kept(scores, start + tl.arange(0, BLOCK), best, temperature, floor, least, TOKENS)
            here = tl.sum(kept)
            if left < here:
                token = start + tl.sum((tl.cumsum(kept, 0) <= left).to(tl.int64))
            left -= here
            start += BLOCK
    tl.store(chosen + row, tl.where(finite, tl.where(given < 0, token, given), -1))


@triton.jit
def _score(
    logits: tl.tensor,
    settings: tl.tensor,
    counts: tl.tensor,
    biases: tl.tensor,
    masks: tl.tensor,
    scores: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Stores the logits after penalties, bias and mask. Returns the top key, its score, and whether all were finite."""
    seat, mask = tl.load(settings + _SEAT).to(tl.int64), tl.load(settings + _MASK).to(tl.int64)
    repetition = tl.load(settings + _REPETITION).to(tl.float32)
    biased = tl.where(tl.load(settings + _BIASED) > 0, TOKENS, 0)  # tokens that have a bias
    presence, frequency = tl.load(settings + _PRESENCE).to(tl.float32), tl.load(settings + _FREQUENCY).to(tl.float32)
    best, first = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    finite = tl.full((BLOCK,), 1, tl.int32)
    for start in range(0, WIDTH, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        inside = ids < TOKENS
        score = tl.load(logits + ids, mask=ids < WIDTH, other=0.0)
        finite &= (tl.abs(score) < float("inf")).to(tl.int32)
        if seat >= 0:
            count = tl.load(counts + seat * TOKENS + ids, mask=inside, other=0)
            score = tl.where(count > 0, tl.where(score > 0, score / repetition, score * repetition), score)
            score -= tl.where(count > 1, presence + frequency * (count >> 1).to(tl.float32), 0.0)
            score += tl.load(biases + seat * TOKENS + ids, mask=ids < biased, other=0.0)
            score = tl.clamp(score, -_LARGE, _LARGE)
        if mask >= 0:
            words = tl.load(masks + mask * ((TOKENS + 31) // 32) + (ids >> 5), mask=inside, other=0)
            score = tl.where(((words >> (ids & 31)) & 1) != 0, score, float("-inf"))
        tl.store(scores + ids, score, mask=inside)
        better = inside & (score > best)
        best, first = tl.where(better, score, best), tl.where(better, ids, first)
    return tl.max(_key(best, first)), tl.max(best), tl.min(finite) > 0


@triton.jit
def _key(score: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << _ID_BITS) + (_LAST_ID - ids)


@triton.jit
def _weight(score: tl.tensor, best: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return (tl.exp((score - best) / temperature) * _ONE).to(tl.int64)


@triton.jit
def _kept(
    scores: tl.tensor,
    ids: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    least: tl.tensor,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    score = tl.load(scores + ids, mask=ids < TOKENS, other=float("-inf"))
    weight = _weight(score, best, temperature)
    return tl.where((_key(score, ids) >= floor) & (weight >= least), weight, 0)


@triton.jit
def _total(
    scores: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    least: tl.tensor,
    weights: tl.tensor,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, TOKENS, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        kept = _kept(scores, ids, best, temperature, floor, least, TOKENS)
        sums += kept
        if weights is not None:
            tl.store(weights + ids, kept, mask=ids < TOKENS)
    return tl.sum(sums)


@triton.jit
def _raise_floor(
    scores: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    enough: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps `enough` tokens or weight. Each bound moves on to a real key, which saves turns."""
    while low < high:
        middle = (low + high) >> 1
        sums = tl.zeros((BLOCK,), tl.int64)
        above, below = sums + high, sums + low
        for start in range(0, TOKENS, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            score = tl.load(scores + ids, mask=ids < TOKENS, other=float("-inf"))
            key = _key(score, ids)
            over = key > middle
            if BY_WEIGHT:
                sums += tl.where(over, _weight(score, best, temperature), 0)
            else:
                sums += over.to(tl.int64)
            above, below = tl.where(over, tl.minimum(above, key), above), tl.where(over, below, tl.maximum(below, key))
        if tl.sum(sums) >= enough:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low
