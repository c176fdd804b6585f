"""Guesses at a reply's next tokens. Each is still drawn as usual, so no drafter can change an answer."""

from array import array
from itertools import cycle, islice
from typing import Protocol


class Drafter(Protocol):
    """One sequence's. It is not part of the fingerprint."""

    def guess(self, tokens: list[int]) -> float:
        """Catch up with `tokens`, which only grow. Returns the chance that each next token of a draft is right."""

    def draft(self, length: int) -> list[int]:
        """That many tokens, which may be none, to follow those of the last `guess`, if it gave a chance above 0."""


_MATCHES = (2, 4, 8, 16)  # lengths that are looked for
_PRIORS = (0.3, 0.5, 0.7, 0.85)  # of a right guess after a match of at least that length
_PRIOR_WEIGHT = 2.0
_MEMORY = 0.97
_ID_BYTES = 4


class Lookup:
    """Finds the last few tokens earlier in the sequence, and goes on as the text did there.

    Every next token is checked against its guess, drafted or not, so the chances are measured and cost no step.
    """

    def __init__(self) -> None:
        self._text = bytearray()  # the ids, since searching bytes is quicker than keeping an index, and far smaller
        self._tokens: list[int] = []
        self._source = 0  # the position of the guess
        self._matched = 0  # tokens before it that equal the last ones
        self._right, self._tried = [0.0] * len(_MATCHES), [0.0] * len(_MATCHES)

    def guess(self, tokens: list[int]) -> float:
        new = tokens[len(self._text) // _ID_BYTES :]
        self._tokens = tokens
        self._text += array("I", new)
        for token in new:
            if not self._matched:
                break
            right, level = tokens[self._source] == token, self._level()
            self._right[level] = _MEMORY * self._right[level] + right
            self._tried[level] = _MEMORY * self._tried[level] + 1
            self._source, self._matched = self._source + 1, self._matched + 1 if right else 0
        for length in _MATCHES:
            if length > self._matched and not self._find(length):
                break
        if not self._matched:
            return 0.0
        level = self._level()
        return (self._right[level] + _PRIOR_WEIGHT * _PRIORS[level]) / (self._tried[level] + _PRIOR_WEIGHT)

    def draft(self, length: int) -> list[int]:
        """A match that runs into the end of the text goes on as a loop."""
        return list(islice(cycle(self._tokens[self._source : self._source + length]), length))

    def _level(self) -> int:
        return min(self._matched.bit_length() - 2, len(_MATCHES) - 1)

    def _find(self, length: int) -> bool:
        """The latest earlier place with the same last `length` tokens."""
        wanted, end = self._text[-length * _ID_BYTES :], len(self._text) - _ID_BYTES
        while (at := self._text.rfind(wanted, 0, end)) > 0 and at % _ID_BYTES:
            end = at + len(wanted) - 1
        if at >= 0:
            self._source, self._matched = at // _ID_BYTES + length, length
        return at >= 0
