"""Sampling on the device. Only the chosen ids and their logprobs come back."""

import math
from collections.abc import Sequence
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from baton.backends.step import Draw, Drawn
from baton.backends.torch.draws import LARGE, ONE, DrawTable
from baton.backends.torch.kernels import Kernels
from baton.backends.torch.transfers import Readback, upload
from baton.request.events import Logprob

_SCORED_ROWS = 64  # at once: each takes several copies of its logits, in 64 bits


class Sample:
    """Draws from rows of logits, in the device's queue. Ids beyond the table's counts are never chosen or listed."""

    def __init__(self, kernels: Kernels, logits: Tensor, draws: Sequence[Draw], table: DrawTable) -> None:
        tokens, scored = table.counts.shape[1], [row for row, draw in enumerate(draws) if draw.logprobs is not None]
        raw = [row for row in scored if not draws[row].processed]
        processed = [row for row in scored if draws[row].processed and _was_uncertain(draws[row])]
        self._certain = [row for row in scored if draws[row].processed and not _was_uncertain(draws[row])]
        self._draws, self.chosen = draws, logits.new_empty(len(draws), dtype=torch.int64)
        weights = logits.new_empty((len(draws), tokens), dtype=torch.int64) if processed else None
        kernels.choose(logits, table, self.chosen, weights)
        self._scores: list[tuple[list[int], Readback]] = []
        for rows, source, score in ((raw, logits, _raw), (processed, weights, _processed)):
            for start in range(0, len(rows), _SCORED_ROWS):
                assert source is not None
                some = rows[start : start + _SCORED_ROWS]
                index = upload(np.array(some, np.int64), logits.device)
                values, most = source[index], max(draws[row].logprobs or 0 for row in some)
                top = _likeliest(values[:, :tokens].float(), most)
                listed = torch.cat((self.chosen[index, None].clamp(min=0), top), dim=1)
                self._scores.append((some, Readback(listed, *score(values, listed))))
        self._ids = Readback(self.chosen)

    def read(self) -> list[Drawn]:
        draws, (ids,) = self._draws, self._ids.lists()
        drawn: list[Drawn] = list(zip(ids, repeat(None)))
        for row in self._certain:
            if ids[row] >= 0:
                drawn[row] = ids[row], Logprob(0.0, [(ids[row], 0.0)][: draws[row].logprobs])
        for rows, scores in self._scores:
            for row, listed, values, total in zip(rows, *scores.lists(), strict=True):
                if ids[row] >= 0:
                    logs = _logprobs(values, total, draws[row].processed)
                    top = [pair for pair in zip(listed[1:], logs[1:], strict=True) if pair[1] > -math.inf]
                    drawn[row] = ids[row], Logprob(logs[0], top[: draws[row].logprobs])
        return drawn


def _was_uncertain(draw: Draw) -> bool:
    return draw.given is None and draw.sampling.temperature > 0


def _raw(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Gaps to the best logit, and the weight of the whole output layer, padding too, as a trainer would sum it."""
    best = logits.amax(dim=1, keepdim=True)
    return (logits.gather(1, ids) - best).clamp(min=-LARGE), ((logits - best).exp() * ONE).long().sum(dim=1)


def _processed(weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Weights, and the sum of all that could have been drawn."""
    return weights.gather(1, ids), weights.sum(dim=1)


def _logprobs(values: list[float], total: int, processed: bool) -> list[float]:
    if processed:
        return [math.log(weight / total) if weight else -math.inf for weight in values]
    return [gap - math.log(total / ONE) for gap in values]


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """`topk` orders equals as it likes, so it gets distinct keys: the float's rank, and then the lower id."""
    if not count:
        return logits.new_empty((len(logits), 0), dtype=torch.int64)
    bits = logits.contiguous().view(torch.int32).long()
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits) * 2**31
    return (keys - torch.arange(logits.shape[1], device=logits.device)).topk(min(count, logits.shape[1])).indices
