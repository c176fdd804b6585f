"""The terminal for a shape of number. Its digits are bounded, so that a model cannot write 0.333... for ever."""

import json
import math
from fractions import Fraction

from baton.guides.schema.facts import Shape, values_of
from baton.guides.terminals import either
from baton.text.tools.grammar import literal

WHOLE_DIGITS = 20  # as many as a 64-bit integer has; more where a bound needs them
DECIMALS = 17  # as many as tell doubles apart
_MAX_DIGITS = 32  # on either side of the point, whatever the bounds
_FRACTION_DIGITS = (9, 6)  # so few that a number that must not be an integer does not round to one
_EXACT = 2**53  # llguidance holds the bounds of its multiples as doubles
_MAX_LISTED = 2000  # so few multiples are written out
_MAX_BOUNDED_STRIDE = 10_000  # between two bounds, llguidance takes 16 ms for this, and 3 s for a million
_MAX_STRIDE = 2**20  # with any bounds, it takes minutes for a hundred million
_BEYOND_EXPONENTS = 1e100


class Numbers:
    """The numbers from `low` to `high`, both counted in units of the last decimal place."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        whole = values_of(shape, "whole")
        steps = [*values_of(shape, "step"), *[Fraction(1)] * (True in whole)]
        self._fraction = False in whole
        self._step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)) or 1)
        self._stepped = bool(steps)
        lows, highs = values_of(shape, "low"), values_of(shape, "high")
        sizes = [Fraction(str(abs(bound))) for bound, _ in lows + highs if bound]
        digits, self._places = _FRACTION_DIGITS if self._fraction else (WHOLE_DIGITS, DECIMALS)
        if self._stepped:
            self._places = next(places for places in range(400) if (self._step * 10**places).denominator == 1)
        elif sizes and min(sizes) < Fraction(1, 10**self._places):
            self._places = min(len(str(int(1 / min(sizes)))) + 2, _MAX_DIGITS)
        inward = [bound for bound, _ in lows if bound > 0] + [-bound for bound, _ in highs if bound < 0]
        digits = min(max([digits, *(len(str(int(bound))) + 1 for bound in inward)]), _MAX_DIGITS)
        largest = 10 ** (digits + self._places) - 1
        self._low = max([-largest, *(self._units(bound, exclusive) for bound, exclusive in lows)])
        self._high = min([largest, *(-self._units(-bound, exclusive) for bound, exclusive in highs)])
        self._stride = int(self._step * 10**self._places) if self._stepped else 1
        self._open_above = all(bound <= 0 for bound, _ in lows) and all(b >= _BEYOND_EXPONENTS for b, _ in highs)
        self._open_below = all(bound >= 0 for bound, _ in highs) and all(b <= -_BEYOND_EXPONENTS for b, _ in lows)

    def listed(self) -> list[int | float] | None:
        """All of them, if there is an `enum`."""
        enums = values_of(self._shape, "enum")
        return [value for value in enums[0] if self._holds(value)] if enums else None

    def exist(self) -> bool:
        if (listed := self.listed()) is not None:
            return bool(listed)
        if self._fraction:
            only_an_integer = self._low == self._high and self._low % 10**self._places == 0
            return self._low <= self._high and not only_an_integer and not (self._stepped and self._places == 0)
        return -(-self._low // self._stride) <= self._high // self._stride

    def terminal(self) -> str | None:
        """None if they are multiples that only `rule` can describe."""
        if (listed := self.listed()) is not None:
            return either(map(literal, dict.fromkeys(text for value in listed for text in _spellings(value))))
        if self._stride != 1:
            first, last = -(-self._low // self._stride), self._high // self._stride
            if last - first >= _MAX_LISTED:
                return None
            multiples = [count * self._step for count in range(first, last + 1)]
            values = [int(each) if each.denominator == 1 else float(each) for each in multiples]
            texts = [json.dumps(value) for value in values if not (self._fraction and isinstance(value, int))]
            return either(map(literal, texts)) if texts else None
        exponents = (
            [] if self._stepped or self._fraction else [rf"/[1-9](\.[0-9]{{1,{DECIMALS}}})?[eE][+-]?[0-9]{{1,2}}/"]
        )
        above = [self._magnitudes(max(self._low, 0), self._high)] if self._high >= 0 else []
        below = [self._magnitudes(max(-self._high, 1), -self._low)] if self._low < 0 else []
        above, below = above + exponents * self._open_above, below + exponents * self._open_below
        return either([*above, *(f'"-" {option}' for option in below)])

    def rule(self) -> str | None:
        """llguidance's own, for multiples. None if that cannot describe them either."""
        scale, limit = 10**self._places, 10**15 if self._places else _EXACT
        low, high = max(self._low, -limit), min(self._high, limit)
        if self._fraction or low > high or self._stride > _MAX_STRIDE or self._places > 9:
            return None
        bounds = {"minimum": low / scale, "maximum": high / scale, "multipleOf": float(self._step)}
        if self._stride > _MAX_BOUNDED_STRIDE:
            if not values_of(self._shape, "high"):
                del bounds["maximum"]
            if not values_of(self._shape, "low"):
                del bounds["minimum"]
            if len(bounds) == 3:
                return None
        schema = {"type": "number" if self._places else "integer", **bounds}
        return f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"

    def _units(self, bound: int | float, exclusive: bool) -> int:
        """The lowest that a lower bound allows. A reader may round to a double, so that too must pass the bound."""
        units: Fraction = Fraction(str(bound)) * 10**self._places
        if not exclusive:
            return math.ceil(units)
        if self._places and abs(bound) < _BEYOND_EXPONENTS:
            return max(math.floor(units) + 1, self._units(math.nextafter(bound, math.inf), False))
        return math.floor(units) + 1

    def _holds(self, value: int | float) -> bool:
        shape = self._shape
        return (
            all(value in values for values in values_of(shape, "enum"))
            and all(value > low if exclusive else value >= low for low, exclusive in values_of(shape, "low"))
            and all(value < high if exclusive else value <= high for high, exclusive in values_of(shape, "high"))
            and not (self._stepped and Fraction(str(value)) % self._step)
            and not (self._fraction and value == int(value))
        )

    def _magnitudes(self, low: int, high: int) -> str:
        digits = max(len(str(high)) - self._places, 1)
        decimals = rf"(\.[0-9]{{1,{self._places}}})?" if self._places else ""
        parts = [f"/(0|[1-9][0-9]{{0,{digits - 1}}}){decimals}/"]
        parts += [f"/{self._at_least(low)}/"] if low else []
        parts += [f"~/{self._at_least(high + 1)}/"] if high + 1 < 10 ** (digits + self._places) else []
        parts += [r"/.*\..*[1-9].*/"] if self._fraction else []
        return f"({' & '.join(parts)})"

    def _at_least(self, units: int) -> str:
        """A regex that, among well-formed magnitudes, matches those of `units` or more."""
        whole, part = divmod(units, 10**self._places)
        decimals = str(part).zfill(self._places).rstrip("0")
        regex = ".*"
        for digit in reversed(decimals):
            regex = f"({digit}{regex}{_above(digit, '.*')})"
        regex = rf"\.{regex}" if decimals else r"(\..*)?"
        for left, digit in enumerate(reversed(str(whole))):
            regex = f"({digit}{regex}{_above(digit, f'[0-9]{{{left}}}.*')})"
        return rf"[0-9]{{{len(str(whole)) + 1}}}.*|{regex}"


def _above(digit: str, rest: str) -> str:
    return "" if digit == "9" else f"|[{int(digit) + 1}-9]{rest}"


def _spellings(value: int | float) -> list[str]:
    return [str(int(value)), json.dumps(value)] if value == int(value) and abs(value) <= _EXACT else [json.dumps(value)]
