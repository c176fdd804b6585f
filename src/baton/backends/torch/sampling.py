"""Sampling on the device. Only the chosen ids and their logprobs come back.

A GPU's float sums depend on the batch, so probabilities become 40-bit integers, whose sums are exact in any order.
"""

import hashlib
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.step import Draw
from baton.request.events import Logprob
from baton.request.generation import Sampling

_ONE = 2.0**40  # the likeliest token's weight
_LARGE = 1e30  # keeps float32 arithmetic on users' numbers clear of infinities


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the forward pass. CUDA has copied pageable memory by the time that this returns."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def sample(logits: Tensor, draws: Sequence[Draw], tokens: int) -> list[tuple[int, Logprob | None]]:
    """Ids from `tokens` on are never chosen or listed."""
    given = [-1 if draw.given is None else draw.given for draw in draws]
    if any(draw.given is not None and not 0 <= draw.given < logits.shape[1] for draw in draws):
        raise ValueError("a given token lies outside the vocabulary")
    finite = logits.isfinite().all(dim=1)
    logits = logits.nan_to_num(0.0, 0.0, 0.0)  # such rows are refused below, but must yield indexes in range
    chosen = upload(np.array(given, np.int64), logits.device)
    weights = None
    if -1 in given:
        drawn, weights = _choose(logits[:, :tokens].clone(), draws)
        chosen = torch.where(chosen < 0, drawn, chosen)
    chosen = torch.where(finite, chosen, -1)
    if all(draw.logprobs is None for draw in draws):
        return [(token, None) for token in chosen.tolist()]
    logprobs = _logprobs(logits, chosen.clamp(min=0), draws, tokens)
    for row, (draw, token) in enumerate(zip(draws, chosen.tolist(), strict=True)):
        if draw.processed and draw.logprobs is not None and token >= 0:
            certain = weights is None or draw.given is not None or not draw.sampling.temperature
            logprobs[row] = _processed(None if weights is None or certain else weights[row], token, draw.logprobs)
    return [(token, logprob if token >= 0 else None) for token, logprob in zip(chosen.tolist(), logprobs, strict=True)]


def _processed(weights: Tensor | None, token: int, count: int) -> Logprob:
    """Among the tokens that could have been drawn. Without weights, the choice was certain."""
    if weights is None:
        return Logprob(0.0, [(token, 0.0)][:count])
    total, ids = weights.sum().item(), _likeliest(weights.float()[None], count)[0]
    top = [
        (id, math.log(weight / total)) for id, weight in zip(ids.tolist(), weights[ids].tolist(), strict=True) if weight
    ]
    return Logprob(math.log(weights[token].item() / total), top)


def _choose(scores: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor | None]:
    """The tokens, and unless all draws are greedy, the weights that they were drawn by."""
    weights = None
    _penalize_and_bias(scores, draws)
    _mask(scores, draws)
    best, chosen = scores.max(dim=1)  # the first of equals
    if any(draw.sampling.temperature > 0 for draw in draws):
        rows = [(d.sampling.temperature, d.sampling.min_p, _uniform(d)) for d in draws]
        temperature, min_p, uniform = upload(np.array(rows, np.float64), scores.device).T[:, :, None]
        shifted = scores - best.clamp(min=-_LARGE)[:, None]
        weights = _weights(shifted / temperature.clamp(1 / _LARGE, _LARGE).float())
        _keep_top(weights, scores, [draw.sampling for draw in draws])
        reached = weights.masked_fill_(weights < (min_p * _ONE).long(), 0).cumsum(dim=1)
        total = reached[:, -1:]
        drawn = torch.searchsorted(reached, torch.minimum((uniform * total).long(), total - 1), right=True)
        chosen = torch.where(temperature[:, 0] > 0, drawn[:, 0], chosen)
    return torch.where(best > -math.inf, chosen, -1), weights


def _weights(shifted: Tensor) -> Tensor:
    return (shifted.exp() * _ONE).long()


def _uniform(draw: Draw) -> float:
    key = struct.pack("<QQQ", draw.sampling.seed % 2**64, draw.choice, draw.position)
    return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 11) / 2**53


def _penalize_and_bias(scores: Tensor, draws: Sequence[Draw]) -> None:
    width = scores.shape[1]
    changes = [(row, *change) for row, draw in enumerate(draws) if (change := _changes(draw, width))]
    if not changes:
        return
    places = upload(np.concatenate([row * width + ids for row, ids, _ in changes]), scores.device)
    numbers = np.concatenate([numbers for _, _, numbers in changes], axis=1).clip(-_LARGE, _LARGE)
    repetition, addend = upload(numbers.astype(np.float32), scores.device)
    old = scores.view(-1)[places]
    new = torch.where(old > 0, old / repetition, old * repetition) + addend
    scores.view(-1)[places] = new.clamp(-_LARGE, _LARGE)


def _changes(draw: Draw, width: int) -> tuple[NDArray[np.int64], NDArray[np.float64]] | None:
    """The ids whose scores change, with each one's repetition penalty and what is then added to it."""
    sampling = draw.sampling
    repeats, counts = sampling.repetition_penalty != 1, sampling.presence_penalty or sampling.frequency_penalty
    if not (repeats or counts or sampling.logit_bias):
        return None
    seen = np.array([*draw.prompt, *draw.output] if repeats else [], np.int64)
    output, times = np.unique(np.array(draw.output if counts else [], np.int64), return_counts=True)
    biased = np.array(list(sampling.logit_bias), np.int64)
    ids = np.unique(np.concatenate((seen, output, biased)))
    repetition, addend = numbers = np.stack((np.ones(len(ids)), np.zeros(len(ids))))
    repetition[ids.searchsorted(seen)] = sampling.repetition_penalty
    addend[ids.searchsorted(output)] -= sampling.presence_penalty + sampling.frequency_penalty * times
    addend[ids.searchsorted(biased)] += list(sampling.logit_bias.values())
    inside = (ids >= 0) & (ids < width)
    return ids[inside], numbers[:, inside]


def _mask(scores: Tensor, draws: Sequence[Draw]) -> None:
    if all(draw.mask is None for draw in draws):
        return
    words = np.full((len(draws), -(-scores.shape[1] // 32)), -1, np.int32)
    for row, draw in zip(words, draws, strict=True):
        if draw.mask is not None:
            row[:] = 0
            row[: len(draw.mask)] = draw.mask[: len(row)]
    bits = upload(words, scores.device)[:, :, None] >> torch.arange(32, dtype=torch.int32, device=scores.device)
    scores.masked_fill_((bits.flatten(1)[:, : scores.shape[1]] & 1) == 0, -math.inf)


def _keep_top(weights: Tensor, scores: Tensor, settings: Sequence[Sampling]) -> None:
    """top_k, then top_p of what that leaves. The likeliest token always stays."""
    width, device = scores.shape[1], scores.device
    cut = [row for row, each in enumerate(settings) if each.temperature > 0 and (each.top_k > 0 or each.top_p < 1)]
    if not cut:
        return
    rows = upload(np.array(cut, np.int64), device)
    limits = [(min(settings[row].top_k, width) or width, settings[row].top_p) for row in cut]
    top_k, top_p = upload(np.array(limits, np.float64), device).T[:, :, None]
    order = scores[rows].argsort(dim=1, descending=True, stable=True)
    ranked = weights[rows].gather(1, order).masked_fill_(torch.arange(width, device=device) >= top_k.long(), 0)
    reached = ranked.cumsum(dim=1)
    enough = (top_p * reached[:, -1:]).ceil().long().clamp(min=1)
    ranked.masked_fill_(reached - ranked >= enough, 0)
    weights[rows] = torch.empty_like(ranked).scatter_(1, order, ranked)


def _logprobs(logits: Tensor, chosen: Tensor, draws: Sequence[Draw], tokens: int) -> list[Logprob | None]:
    """Normalized over the whole output layer, padding too, as a trainer would compute them."""
    best = logits.amax(dim=1, keepdim=True)
    totals = _weights(logits - best).sum(dim=1)
    likeliest = _likeliest(logits[:, :tokens], max(draw.logprobs or 0 for draw in draws))
    ids = torch.cat((chosen[:, None], likeliest), dim=1)
    gaps = (logits.gather(1, ids) - best).clamp(min=-_LARGE)
    results: list[Logprob | None] = []
    for draw, total, row_ids, row_gaps in zip(draws, totals.tolist(), ids.tolist(), gaps.tolist(), strict=True):
        values = [gap - math.log(total / _ONE) for gap in row_gaps]
        top = list(zip(row_ids[1:], values[1:], strict=True))
        results.append(None if draw.logprobs is None else Logprob(values[0], top[: draw.logprobs]))
    return results


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """`topk` orders equals as it likes, so it gets distinct keys: the float's rank, and then the lower id."""
    bits = logits.contiguous().view(torch.int32).long()
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits) * 2**31
    return (keys - torch.arange(logits.shape[1], device=logits.device)).topk(min(count, logits.shape[1])).indices
