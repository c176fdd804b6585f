"""The operations that models are made of. Each stands for its own result: `width` floats for each token of a step.

They compute nothing. A backend has one kernel for each, under its name: csrc/operations/ and torch/operations.py.
"""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.backends.layer_cache import WIDEST_RING, FullKV, LayerCache, Recurrent, WindowKV

Floats = NDArray[np.float32]
Activation = Literal["silu", "gelu_tanh", "gelu", "sigmoid", "tanh"]


class Matrix(Protocol):
    """Weights in a backend's own layout, with their bias if they have one."""

    @property
    def rows(self) -> int: ...

    @property
    def columns(self) -> int: ...


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """Its fields hold other operations (its inputs), matrices or lists of them, `Floats`, numbers and strings."""

    @property
    def width(self) -> int:
        raise NotImplementedError

    @property
    def cache(self) -> LayerCache | None:
        """What it remembers from one step to the next."""
        return None

    @property
    def products(self) -> int:
        """Its multiply-adds for one token, where they are many. The scheduler sizes steps by them."""
        return 0


@dataclass(frozen=True, eq=False, repr=False)
class OnRows(Operation):
    """One whose result is as wide as its first input, unless it says otherwise."""

    x: Operation

    @property
    def width(self) -> int:
        return self.x.width


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Operation):
    """The table's row `offset` + the token's id, or its position, or which text of a pair it is in (0 or 1)."""

    table: Matrix
    by: Literal["token", "position", "text"] = "token"
    offset: int = 0

    @property
    def width(self) -> int:
        return self.table.columns


@dataclass(frozen=True, eq=False, repr=False)
class Linear(OnRows):
    """x @ matrix.T + bias + residual. `parts` tells adapters the name and row count of each layer that is fused."""

    matrix: Matrix
    residual: Operation | None = None
    parts: tuple[tuple[str, int], ...] = ()

    @property
    def width(self) -> int:
        return self.matrix.rows

    @property
    def products(self) -> int:
        return self.matrix.rows * self.matrix.columns


@dataclass(frozen=True, eq=False, repr=False)
class Norm(OnRows):
    """Of each run of len(weight) elements, such as a head: layer norm if there is a bias, otherwise RMS norm."""

    weight: Floats
    epsilon: float
    bias: Floats | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Activate(OnRows):
    """function(x), or if gated, function(first half) * second half."""

    function: Activation
    gated: bool = False

    @property
    def width(self) -> int:
        return self.x.width // 2 if self.gated else self.x.width


@dataclass(frozen=True, eq=False, repr=False)
class Add(OnRows):
    y: Operation


@dataclass(frozen=True, eq=False, repr=False)
class Multiply(OnRows):
    y: Operation  # as wide as `x`, or one number


@dataclass(frozen=True, eq=False, repr=False)
class Scale(OnRows):
    factors: Floats  # as wide as `x`, or one number


@dataclass(frozen=True, eq=False, repr=False)
class Slice(OnRows):
    start: int
    end: int

    @property
    def width(self) -> int:
        return self.end - self.start


@dataclass(frozen=True, eq=False, repr=False)
class Rope(Operation):
    """gain * cos(position * frequencies), and then the sines. Layers that turn alike should share one."""

    frequencies: Floats
    gain: float = 1.0

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True, eq=False, repr=False)
class Attend(OnRows):
    """Stores the keys and values of rows laid out as [queries | keys | values] in float16, and attends over them."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None = None  # turns element i of a head with element i + rope.width / 2, and leaves the rest
    window: int | None = None  # a token sees this many positions, its own included
    query_norm: Floats | None = None  # RMS norm over each head, before RoPE
    key_norm: Floats | None = None
    value_norm: Floats | None = None
    norm_epsilon: float = 0.0
    sinks: Floats | None = None  # each head's score for a position that has no value
    soft_cap: float | None = None  # score = cap * tanh(score / cap)
    value_is_key: bool = False  # `x` has no values: they are the keys before their norm and RoPE
    shares: "Attend | None" = None  # `x` has only queries, for that layer's keys and values. The windows are equal
    causal: bool = True  # otherwise a span is a whole text, each token sees all of it, and nothing is kept

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def cache(self) -> LayerCache | None:
        if self.shares or not self.causal:
            return None
        if self.window and self.window <= WIDEST_RING:
            return WindowKV(self.kv_heads, self.head_size, self.window)
        return FullKV(self.kv_heads, self.head_size)


@dataclass(frozen=True, eq=False, repr=False)
class Convolve(OnRows):
    """Each channel by itself: bias + the sum of weights[tap] * the input `taps - 1 - tap` tokens ago."""

    weights: Floats  # [taps, width], with two taps or more
    bias: Floats | None = None

    @property
    def cache(self) -> LayerCache:
        return Recurrent(self.weights[1:].size)


@dataclass(frozen=True, eq=False, repr=False)
class Pool(OnRows):
    """A span is a whole text, and its last row becomes the mean of its rows, or its first row."""

    how: Literal["mean", "first"]


@dataclass(frozen=True, eq=False, repr=False)
class Pick(OnRows):
    """Cuts `x` into runs of `size` elements, such as heads, and joins those that `order` numbers."""

    size: int
    order: Floats

    @property
    def width(self) -> int:
        return self.size * len(self.order)


@dataclass(frozen=True, eq=False, repr=False)
class ScaleByPosition(OnRows):
    """Multiplies the first `columns` elements by factors[position // period], or past their end by the last."""

    factors: Floats
    period: int
    columns: int


@dataclass(frozen=True, eq=False, repr=False)
class DeltaRule(OnRows):
    """The gated delta rule over rows laid out as [queries | keys | values], one token after another.

    Queries and keys get unit length, and neighbouring value heads share them. A value head's state S is a matrix:

        S *= exp(rate * softplus(forget + forget_bias))
        S += outer(key, sigmoid(write) * (value - key @ S))
        result = query @ S / sqrt(key_size)
    """

    write: Operation  # these four have one number for each value head
    forget: Operation
    forget_bias: Floats
    rates: Floats  # negative
    key_heads: int
    key_size: int
    value_size: int

    @property
    def width(self) -> int:
        return len(self.rates) * self.value_size

    @property
    def cache(self) -> LayerCache:
        return Recurrent(len(self.rates) * self.key_size * (self.value_size + -self.value_size % 16))

    @property
    def products(self) -> int:
        return 8 * self.width * self.key_size  # four in floats, each of which costs two of a quantized matrix's


@dataclass(frozen=True, eq=False, repr=False)
class Route(OnRows):
    """From a logit for each expert: the numbers of the `count` best, and then their weights. Ties go to the first."""

    count: int
    function: Literal["softmax", "sigmoid"] = "softmax"  # makes weights of the logits
    normalized: bool = True  # the chosen weights are divided by their sum + `epsilon`
    epsilon: float = 0.0
    bias: Floats | None = None  # is added to the logits
    choice_bias: Floats | None = None  # is added to the sigmoids for the choice alone
    scales: Floats | None = None  # each expert's weight is multiplied by its own, last of all

    @property
    def width(self) -> int:
        return 2 * self.count


@dataclass(frozen=True, eq=False, repr=False)
class Experts(OnRows):
    """residual + the weighted sum of down(function(gate) * up) over a row's experts, where [gate | up] = gate_up(x).

    With a `limit`, the activation is g * sigmoid(slope * g) * (u + 1), where g = min(gate, limit) and u is `up`
    clamped to the limit on both sides.
    """

    route: Route
    gate_up: list[Matrix]
    down: list[Matrix]
    function: Activation = "silu"
    limit: float | None = None
    slope: float = 1.0
    residual: Operation | None = None

    @property
    def products(self) -> int:
        return self.route.count * 3 * self.down[0].rows * self.down[0].columns
