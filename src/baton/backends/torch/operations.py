"""Each operation of `baton.backends.ops` on one batch. Elementwise +, - and * are exact, so PyTorch's own will do."""

from collections import defaultdict
from typing import cast

import numpy as np
import torch
from torch import Tensor

from baton.backends import ops
from baton.backends.layer_cache import WindowKV
from baton.backends.torch import reference
from baton.backends.torch.delta_rule import delta_rule
from baton.backends.torch.experts import experts, route
from baton.backends.torch.kernels import linear
from baton.backends.torch.program import Lowering, Pass
from baton.backends.torch.transfers import upload
from baton.backends.torch.weights import DeviceMatrix


def _embed(op: ops.Embed, now: Pass) -> Tensor:
    index = now.batch.tokens if op.by == "token" else now.batch.positions
    if op.by == "text":
        index = torch.zeros_like(index)
        for span, rows in now.rows_by_span():
            index[rows] = 0 if not span.second_text else now.batch.positions[rows] >= span.second_text
    return cast(DeviceMatrix, op.table).blocks[0].rows(index + op.offset if op.offset else index)


def _linear(op: ops.Linear, now: Pass) -> Tensor:
    kernels, dtype = now.program.kernels, now.program.dtype
    x, residual = now[op.x].to(dtype).contiguous(), now[op.residual] if op.residual else None
    if op.residual and now.readers[op.residual] > 1:
        residual = now[op.residual].clone()
    users = defaultdict[str, list[int]](list)
    for span, rows in now.rows_by_span() if now.program.adapters else ():
        if span.adapter and now.place in now.program.adapters[span.adapter]:
            users[span.adapter] += range(rows.start, rows.stop)
    matrix, gate = cast(DeviceMatrix, op.matrix), now.program.gates.get(op)
    if gate and len(matrix.blocks) == 1 and not users:
        kernels.gated_matmul(x, matrix.blocks[0], matrix.bias, gate.function, out := now.empty(gate))
        return out
    out = linear(kernels, x, matrix, residual)
    for name, listed in users.items():
        index = upload(np.array(listed, np.int64), x.device)
        for first_row, down, up in now.program.adapters[name][now.place]:
            low = linear(kernels, x[index].float(), cast(DeviceMatrix, down))
            out[index, first_row : first_row + up.rows] += linear(kernels, low, cast(DeviceMatrix, up))
    return out


def _norm(op: ops.Norm, now: Pass) -> Tensor:
    vectors, out, size = now.program.vectors[op], now.empty(op), len(op.weight)
    x = now[op.x].contiguous().view(-1, size)
    now.program.kernels.norm(x, vectors["weight"], vectors.get("bias"), op.epsilon, out.view(-1, size))
    return out


def _activate(op: ops.Activate, now: Pass) -> Tensor:
    if op.gated and now[op.x].shape[1] == op.width:  # its matmul has applied it
        return now[op.x]
    now.program.kernels.activate(now[op.x].contiguous(), op.function, op.gated, out := now.empty(op))
    return out


def _attend(op: ops.Attend, now: Pass) -> Tensor:
    x, out = now[op.x].contiguous(), now.empty(op)
    vectors = now.program.vectors[op] | (now.program.vectors[op.rope] if op.rope else {})
    if not op.causal:
        for _, rows in now.rows_by_span():
            reference.attend_text(x[rows], op, vectors, out[rows])
        return out
    kept = (op.shares or op).cache
    batch = now.batch_in_ring(kept) if isinstance(kept, WindowKV) else now.batch
    now.program.kernels.attend(x, op, vectors, batch, now.cache_of(op), out)
    return out


def _convolve(op: ops.Convolve, now: Pass) -> Tensor:
    vectors, out = now.program.vectors[op], torch.zeros_like(now[op.x])
    for span, rows in now.rows_by_span():
        state = now.cache_of(op)[span.state].view(-1, op.width)
        inputs = torch.cat((state if span.start else torch.zeros_like(state), now[op.x][rows]))
        for tap, weights in enumerate(vectors["weights"]):
            out[rows] += inputs[tap : tap + len(span.tokens)] * weights
        state.copy_(inputs[-len(state) :])
    return out + vectors["bias"] if "bias" in vectors else out


def _pool(op: ops.Pool, now: Pass) -> Tensor:
    out = torch.zeros_like(now[op.x])
    for _, rows in now.rows_by_span():
        text = now[op.x][rows].clone()  # a sum's order may depend on where its input is aligned
        out[rows.stop - 1] = text.mean(dim=0) if op.how == "mean" else text[0]
    return out


def _pick(op: ops.Pick, now: Pass) -> Tensor:
    return torch.unflatten(now[op.x], 1, (-1, op.size))[:, now.program.vectors[op]["order"].long()].flatten(1)


def _scale_by_position(op: ops.ScaleByPosition, now: Pass) -> Tensor:
    out, index = now[op.x].clone(), (now.batch.positions // op.period).clamp(0, len(op.factors) - 1)
    out[:, : op.columns] *= now.program.vectors[op]["factors"][index, None]
    return out


LOWERINGS: dict[type[ops.Operation], Lowering] = {
    ops.Embed: _embed,
    ops.Linear: _linear,
    ops.Norm: _norm,
    ops.Activate: _activate,
    ops.Add: lambda op, now: now[op.x] + now[op.y],
    ops.Multiply: lambda op, now: now[op.x] * now[op.y],
    ops.Scale: lambda op, now: now[op.x] * now.program.vectors[op]["factors"],
    ops.Slice: lambda op, now: now[op.x][:, op.start : op.end].clone(),
    ops.Rope: lambda op, now: now.batch.positions,  # attention's kernels make the angles themselves
    ops.Attend: _attend,
    ops.Convolve: _convolve,
    ops.Pool: _pool,
    ops.Pick: _pick,
    ops.ScaleByPosition: _scale_by_position,
    ops.DeltaRule: delta_rule,
    ops.Route: route,
    ops.Experts: experts,
}
