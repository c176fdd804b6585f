"""A mixture of experts over the backend's matmul. It reads the choices back from the device, as no graph may."""

from collections import Counter
from typing import cast

import torch
from torch import Tensor

from baton.backends.ops import Activation, Experts, Route
from baton.backends.torch.kernels import linear
from baton.backends.torch.program import Pass
from baton.backends.torch.weights import DeviceMatrix


def route(op: Route, now: Pass) -> Tensor:
    vectors = now.program.vectors[op]
    scores = now[op.x] + vectors["bias"] if "bias" in vectors else now[op.x]
    if op.function == "sigmoid":
        weights = _activated(now, scores, "sigmoid")
        scores = weights + vectors["choice_bias"] if "choice_bias" in vectors else weights
    else:
        weights = torch.stack([row.softmax(dim=0) for row in scores])
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : op.count]
    weights = weights.gather(1, best)
    if op.normalized:
        weights = weights / sum(torch.split(weights, 1, dim=1), op.epsilon)
    return torch.cat((best.float(), weights * vectors["scales"][best] if "scales" in vectors else weights), dim=1)


def experts(op: Experts, now: Pass) -> Tensor:
    kernels, dtype = now.program.kernels, now.program.dtype
    x, (best, weights) = now[op.x].to(dtype), now[op.route].chunk(2, dim=1)
    order = best.flatten().argsort(stable=True)  # of the visits, each of which is one row's turn with one expert
    visits = Counter(best.flatten()[order].long().tolist())  # by expert, in order

    def multiplied(rows: Tensor, matrices: list[DeviceMatrix]) -> Tensor:
        pairs = zip(visits, torch.split(rows, [*visits.values()]), strict=True)
        return torch.cat([linear(kernels, some, matrices[expert]) for expert, some in pairs])

    hidden = multiplied(x[order // op.route.count], cast(list[DeviceMatrix], op.gate_up))
    gate, up = hidden.chunk(2, dim=1)
    if op.limit is None:
        hidden = _activated(now, gate, op.function) * up
    else:
        gate = gate.clamp(max=op.limit)
        hidden = gate * _activated(now, gate * op.slope, "sigmoid") * (up.clamp(-op.limit, op.limit) + 1)
    results = multiplied(hidden.to(dtype), cast(list[DeviceMatrix], op.down))[order.argsort()]
    weighted = results.view(len(x), op.route.count, -1) * weights[..., None]
    start = now[op.residual] if op.residual else torch.zeros_like(weighted[:, 0])
    return sum(weighted.unbind(1), start)  # in the order of the row's own ranking


def _activated(now: Pass, x: Tensor, function: Activation) -> Tensor:
    x = x.contiguous()
    now.program.kernels.activate(x, function, False, out := torch.empty_like(x))
    return out
