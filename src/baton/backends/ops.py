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
