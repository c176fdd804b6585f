"""What the two sets of kernels, plain PyTorch and Triton, both offer.

Sums stay in float32. What feeds a matmul is rounded to the network's own type.
"""

from typing import Protocol

import torch
from torch import Tensor

from baton.backends.ops import Activation, Attend
from baton.backends.torch.batch import LANES, StepRows
from baton.backends.torch.draws import DrawTable
from baton.backends.torch.weights import Block, DeviceMatrix

Vectors = dict[str, Tensor]  # an operation's arrays on the device, by the name of their field


class Kernels(Protocol):
    """A module that fills each `out`. A row's result depends on that row, and for attention its sequence, alone."""

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor) -> None:
        """Layer norm if there is a bias, otherwise RMS norm."""

    def matmul(self, x: Tensor, block: Block, bias: Tensor | None, out: Tensor, accumulate: bool) -> None: ...

    def gated_matmul(self, x: Tensor, block: Block, bias: Tensor | None, function: Activation, out: Tensor) -> None:
        """The same bits as `matmul` and then a gated `activate`."""

    def activate(self, x: Tensor, function: Activation, gated: bool, out: Tensor) -> None: ...

    def attend(self, x: Tensor, layer: Attend, vectors: Vectors, batch: StepRows, cache: Tensor, out: Tensor) -> None:
        """`cache` is one layer's: [2, slots, KV heads, head size]. `vectors` also has RoPE's "frequencies"."""

    def choose(self, logits: Tensor, table: DrawTable, chosen: Tensor, weights: Tensor | None) -> None:
        """Each row's token, or -1. `weights` gets those that it was drawn by, where there was a choice."""


def has_triton_kernel(layer: Attend) -> bool:
    """Any other layer runs on the plain kernel, which no graph can record."""
    extras = layer.sinks is not None or layer.value_norm is not None or layer.soft_cap or layer.value_is_key
    fits = layer.head_size <= 256 and layer.heads <= LANES * layer.kv_heads
    turns_all = layer.rope is None or layer.rope.width == layer.head_size
    return layer.causal and fits and turns_all and not (extras or layer.shares)


def linear(kernels: Kernels, x: Tensor, matrix: DeviceMatrix, residual: Tensor | None = None) -> Tensor:
    """The result takes the place of `residual`."""
    out = x.new_empty((len(x), matrix.rows), dtype=torch.float32) if residual is None else residual
    start = 0
    for block in matrix.blocks:
        columns = slice(start, start + len(block.values))
        bias = None if matrix.bias is None else matrix.bias[columns]
        kernels.matmul(x, block, bias, out[:, columns], accumulate=residual is not None)
        start = columns.stop
    return out
