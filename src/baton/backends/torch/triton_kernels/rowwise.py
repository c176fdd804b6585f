"""Norms and activations. A program never sees more than one row."""

# mypy: allow-untyped-decorators
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.ops import Activation

_ACTIVATE_BLOCK = 1024


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor) -> None:
    rows, width = x.shape
    _norm[(rows,)](
        x, weight, bias, out, epsilon, width, triton.next_power_of_2(width), num_warps=8, enable_fp_fusion=False
    )


def activate(x: Tensor, function: Activation, gated: bool, out: Tensor) -> None:
    rows, width = out.shape
    _activate[(rows, triton.cdiv(width, _ACTIVATE_BLOCK))](
        x, out, width, function, gated, _ACTIVATE_BLOCK, enable_fp_fusion=False
    )


@triton.jit
def _norm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH
    values = tl.load(x + row + columns, mask=inside, other=0.0)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * tl.load(weight + columns, mask=inside)
    if bias is not None:
        values += tl.load(bias + columns, mask=inside)
    tl.store(out + row + columns, values.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _activate(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH
    source = x + (2 * row if GATED else row) + columns
    values = activated(tl.load(source, mask=inside, other=0.0), FUNCTION)
    if GATED:
        values *= tl.load(source + WIDTH, mask=inside, other=0.0)
    tl.store(out + row + columns, values.to(out.dtype.element_ty), mask=inside)


@triton.jit
def activated(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957... is 2 * sqrt(2 / pi)."""
    if FUNCTION == "silu":
        y = x * tl.sigmoid(x)
    elif FUNCTION == "gelu_tanh":
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "tanh":
        y = 2 * tl.sigmoid(2 * x) - 1
    else:
        tl.static_assert(FUNCTION == "sigmoid")
        y = tl.sigmoid(x)
    return y
