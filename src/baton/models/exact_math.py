"""Functions whose results decide bits. libm and numpy round them differently from one machine to another.

+, -, *, / and `math.sqrt` are correctly rounded everywhere, so models may use those freely, on arrays too.
"""

import math
from decimal import Context, Decimal

_DIGITS = Context(prec=34)


def log(x: float) -> float:
    return float(_DIGITS.ln(Decimal(float(x))))


def exp(x: float) -> float:
    return float(_DIGITS.exp(Decimal(float(x))))


def power(base: float, exponent: float) -> float:
    return float(_DIGITS.exp(_DIGITS.multiply(_DIGITS.ln(Decimal(float(base))), Decimal(float(exponent)))))


def inverse_root(x: float) -> float:
    return 1 / math.sqrt(x)
