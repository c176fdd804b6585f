"""A model's operations on one batch, as calls of either set of kernels.

Sums stay in float32: `embed` and `linear` give that type. What feeds a matmul is rounded to the network's own type.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from baton.backends.ops import Activation, Attention, Rope
from baton.backends.torch.batch import Batch
from baton.backends.torch.weights import Block, DeviceMatrix


class Kernels(Protocol):
    """A module that fills each `out`. A row's result depends on that row, and for attention its sequence, alone."""

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor) -> None:
        """Layer norm if there is a bias, otherwise RMS norm."""

    def matmul(self, x: Tensor, block: Block, bias: Tensor | None, out: Tensor, accumulate: bool) -> None: ...

    def activate(self, x: Tensor, function: Activation, gated: bool, out: Tensor) -> None: ...

    def attend(
        self, qkv: Tensor, attention: Attention, frequencies: Tensor | None, batch: Batch, cache: Tensor, out: Tensor
    ) -> None:
        """`cache` is one layer's: [2, slots, KV heads, head size]."""


def linear(kernels: Kernels, x: Tensor, matrix: DeviceMatrix, residual: Tensor | None = None) -> Tensor:
    out = x.new_empty((len(x), matrix.outputs), dtype=torch.float32) if residual is None else residual
    start = 0
    for block in matrix.blocks:
        columns = slice(start, start + len(block.values))
        bias = None if matrix.bias is None else matrix.bias[columns]
        kernels.matmul(x, block, bias, out[:, columns], accumulate=residual is not None)
        start = columns.stop
    return out


@dataclass(frozen=True)
class TorchOps:
    """Implements `Ops`, whose opaque types are all `Any` here."""

    kernels: Kernels
    dtype: torch.dtype
    cache: Tensor
    frequencies: dict[Rope, Tensor]  # filled by the first pass, so that recording a graph copies nothing
    batch: Batch

    def embed(self, tokens: Any, positions: Any = None) -> Any:
        x = tokens.blocks[0].rows(self.batch.tokens)
        return x if positions is None else x + positions.blocks[0].rows(self.batch.positions)

    def rms_norm(self, x: Any, weight: Any, epsilon: float) -> Any:
        return self.layer_norm(x, weight, None, epsilon)

    def layer_norm(self, x: Any, weight: Any, bias: Any, epsilon: float) -> Any:
        out = self._new(x, x.shape[1])
        self.kernels.norm(x, weight, bias, epsilon, out)
        return out

    def linear(self, x: Any, matrix: Any, residual: Any = None) -> Any:
        return linear(self.kernels, x, matrix, residual)

    def activate(self, x: Any, function: Activation, gated: bool) -> Any:
        out = self._new(x, x.shape[1] // 2 if gated else x.shape[1])
        self.kernels.activate(x, function, gated, out)
        return out

    def attend(self, qkv: Any, attention: Attention) -> Any:
        rope = attention.rope
        if rope is not None and rope not in self.frequencies:
            self.frequencies[rope] = torch.tensor(rope.frequencies, device=qkv.device)
        frequencies = None if rope is None else self.frequencies[rope]
        out = self._new(qkv, attention.heads * self.cache.shape[-1])
        self.kernels.attend(qkv, attention, frequencies, self.batch, self.cache[attention.layer], out)
        return out

    def _new(self, x: Tensor, width: int) -> Tensor:
        return x.new_empty((len(x), width), dtype=self.dtype)
