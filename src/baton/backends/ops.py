"""What a model is written against: weights go in once, and a forward pass is a chain of these calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NewType, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.checkpoints.weights import Weight

# Each backend has its own types behind these. A model only passes them on.
Tensor = NewType("Tensor", object)  # one row a token
Matrix = NewType("Matrix", object)
Vector = NewType("Vector", object)

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns element i of a head with element i + head_size / 2, by position * frequencies[i]."""

    frequencies: NDArray[np.float32]  # [head_size / 2]
    gain: float = 1.0  # multiplies cos and sin


@dataclass(frozen=True)
class Attention:
    """One layer's causal attention. The KV heads and the head size are the cache's."""

    layer: int
    heads: int
    scale: float
    rope: Rope | None = None
    window: int | None = None  # a token sees this many positions, its own included
    query_norm: Vector | None = None  # RMS norm over each head, before RoPE
    key_norm: Vector | None = None
    norm_epsilon: float = 0.0


@dataclass(frozen=True)
class KVShape:
    layers: int
    heads: int
    head_size: int

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.heads * self.head_size * 2


class Loader(Protocol):
    """Copies weights into a backend's own layout, quantizing plain arrays if it was asked to."""

    def matrix(self, parts: Sequence[Weight], bias: NDArray[Any] | None = None) -> Matrix:
        """The parts' rows, one after another. Parts may differ in format."""

    def table(self, weight: Weight, exact: bool = False) -> Matrix:
        """An embedding or output layer, for `embed` and `linear`. It keeps 8 bits or more; `exact` keeps all."""

    def vector(self, values: NDArray[Any]) -> Vector: ...


class Ops(Protocol):
    """The operations of one step. A backend may record them once and replay them."""

    def embed(self, tokens: Matrix, positions: Matrix | None = None) -> Tensor:
        """Each token's row of `tokens`, plus its position's row of `positions`."""

    def rms_norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor: ...

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, epsilon: float) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """x @ matrix.T + bias + residual. The result may take the place of `residual`."""

    def activate(self, x: Tensor, function: Activation, gated: bool) -> Tensor:
        """function(x), or if gated, function(first half) * second half."""

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        """Store the keys and values of rows laid out as [queries | keys | values], and attend over the cache."""


@dataclass(frozen=True)
class Network:
    """A loaded model. `forward` ends with the last norm, and `head` turns its rows into logits."""

    forward: Callable[[Ops], Tensor]
    head: Matrix
    kv_shape: KVShape
    vocab_size: int  # rows of `head`
    context: int
