"""Sampling on the device. Only the chosen ids and their logprobs come back."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton.backends.step import Draw, Drawn
from baton.backends.torch.batch import upload
from baton.backends.torch.draws import LARGE, ONE, DrawTable
from baton.backends.torch.kernels import Kernels
from baton.request.events import Logprob

_SCORED_ROWS = 64  # at once: each takes several copies of its logits, in 64 bits


def sample(kernels: Kernels, logits: Tensor, draws: Sequence[Draw], table: DrawTable) -> list[Drawn]:
    """Ids beyond the width of the table's counts are never chosen or listed."""
    tokens, scored = table.counts.shape[1], [row for row, draw in enumerate(draws) if draw.logprobs is not None]
    chosen, weights = logits.new_empty(len(draws), dtype=torch.int64), None
    if any(_was_uncertain(draws[row]) for row in scored if draws[row].processed):
        weights = logits.new_empty((len(draws), tokens), dtype=torch.int64)
    kernels.choose(logits, table, chosen, weights)
    ids = chosen.tolist()
    drawn: list[Drawn] = [(token, None) for token in ids]
    scored = [row for row in scored if ids[row] >= 0]
    for row in scored:
        if (draw := draws[row]).processed and not _was_uncertain(draw):
            drawn[row] = ids[row], Logprob(0.0, [(ids[row], 0.0)][: draw.logprobs])
    raw = [row for row in scored if not draws[row].processed]
    processed = [row for row in scored if draws[row].processed and _was_uncertain(draws[row])]
    for rows, source, score in ((raw, logits, _raw), (processed, weights, _processed)):
        for start in range(0, len(rows), _SCORED_ROWS):
            assert source is not None
            some = rows[start : start + _SCORED_ROWS]
            index, most = upload(np.array(some, np.int64), logits.device), max(draws[row].logprobs or 0 for row in some)
            values = source[index]
            listed = torch.cat((chosen[index, None], _likeliest(values[:, :tokens].float(), most)), dim=1)
            for row, row_ids, logs in zip(some, listed.tolist(), score(values, listed), strict=True):
                top = [pair for pair in zip(row_ids[1:], logs[1:], strict=True) if pair[1] > -math.inf]
                drawn[row] = ids[row], Logprob(logs[0], top[: draws[row].logprobs])
    return drawn


def _was_uncertain(draw: Draw) -> bool:
    return draw.given is None and draw.sampling.temperature > 0


def _raw(logits: Tensor, ids: Tensor) -> list[list[float]]:
    """Normalized over the whole output layer, padding too, as a trainer would compute them."""
    best = logits.amax(dim=1, keepdim=True)
    totals = ((logits - best).exp() * ONE).long().sum(dim=1).tolist()
    gaps = (logits.gather(1, ids) - best).clamp(min=-LARGE).tolist()
    return [[gap - math.log(total / ONE) for gap in row] for total, row in zip(totals, gaps, strict=True)]


def _processed(weights: Tensor, ids: Tensor) -> list[list[float]]:
    """Among the tokens that could have been drawn."""
    rows = zip(weights.sum(dim=1).tolist(), weights.gather(1, ids).tolist(), strict=True)
    return [[math.log(weight / total) if weight else -math.inf for weight in row] for total, row in rows]


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """`topk` orders equals as it likes, so it gets distinct keys: the float's rank, and then the lower id."""
    if not count:
        return logits.new_empty((len(logits), 0), dtype=torch.int64)
    bits = logits.contiguous().view(torch.int32).long()
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits) * 2**31
    return (keys - torch.arange(logits.shape[1], device=logits.device)).topk(min(count, logits.shape[1])).indices
