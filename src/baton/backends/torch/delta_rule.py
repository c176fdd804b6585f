"""The gated delta rule in plain PyTorch. Every call has one token's shapes, so batch and span change no bit."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from baton.backends.ops import DeltaRule
from baton.backends.torch.program import Pass


def delta_rule(op: DeltaRule, now: Pass) -> Tensor:
    vectors, heads, keys = now.program.vectors[op], len(op.rates), 2 * op.key_heads * op.key_size
    x, write, forget = now[op.x], now[op.write], now[op.forget] + vectors["forget_bias"]
    out = x.new_zeros((len(x), heads, op.value_size))
    for span, rows in now.rows_by_span():
        kept = now.cache_of(op)[span.state].view(heads, op.key_size, -1)[..., : op.value_size]
        state = kept.clone() if span.start else torch.zeros_like(kept)
        for row in range(rows.start, rows.stop):
            pair = x[row, :keys].view(2, op.key_heads, op.key_size, 1)
            pair = pair * torch.rsqrt(pair.square().sum(dim=2, keepdim=True) + 1e-6)
            query, key = pair.repeat_interleave(heads // op.key_heads, dim=1)
            state *= (vectors["rates"] * functional.softplus(forget[row])).exp()[:, None, None]
            change = (x[row, keys:].view(heads, -1) - (state * key).sum(dim=1)) * write[row].sigmoid()[:, None]
            state += key * change[:, None]
            out[row] = (state * query).sum(dim=1)
        kept.copy_(state)
    return out.flatten(1) * (1 / math.sqrt(op.key_size))
