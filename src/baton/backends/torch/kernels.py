"""What the two sets of kernels, plain PyTorch and Triton, both offer.

Sums stay in float32. What feeds a matmul is rounded to the network's own type.
"""

from typing import Protocol

import torch
from torch import Tensor

from baton.backends.ops import Activation, Attend
from baton.backends.torch.batch import Batch
from baton.backends.torch.weights import Block, DeviceMatrix

Vectors = dict[str, Tensor]  # an operation's arrays on the device, by the name of their field


class Kernels(Protocol):
    """A module that fills each `out`. A row's result depends on that row, and for attention its sequence, alone."""

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor) -> None:
        """Layer norm if there is a bias, otherwise RMS norm."""

    def matmul(self, x: Tensor, block: Block, bias: Tensor | None, out: Tensor, accumulate: bool) -> None: ...

    def activate(self, x: Tensor, function: Activation, gated: bool, out: Tensor) -> None: ...

    def attend(self, x: Tensor, layer: Attend, vectors: Vectors, batch: Batch, cache: Tensor, out: Tensor) -> None:
        """`cache` is one layer's: [2, slots, KV heads, head size]. `vectors` also has RoPE's "frequencies"."""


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
