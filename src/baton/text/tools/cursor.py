"""Reads text that arrives in pieces as if all of it were there: a reader is a generator, and yields to wait."""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]


class EndOfText(Exception):
    """The text ended where a reader needed more."""


class Cursor:
    """The first `known` characters are a continued message, which the client has already."""

    def __init__(self, known: int = 0) -> None:
        self.ended = False
        self._text, self._at = "", 0
        self._known = known  # counted from the start of `_text`

    def add(self, text: str) -> None:
        self._text, self._known, self._at = self._text[self._at :] + text, self._known - self._at, 0

    def advance(self, count: int) -> None:
        self._at += count

    def peek(self, offset: int = 0) -> Reading[str]:
        """One character, or nothing at the end."""
        while self._at + offset >= len(self._text) and not self.ended:
            yield
        return self._text[self._at + offset : self._at + offset + 1]

    def next(self) -> Reading[str]:
        if not (character := (yield from self.peek())):
            raise EndOfText
        self._at += 1
        return character

    def sees(self, *options: str, offset: int = 0) -> Reading[str]:
        """The first of the options that stands there, or nothing."""
        for option in options:
            while not self._text.startswith(option, self._at + offset):
                start = self._at + offset
                if self.ended or not option.startswith(self._text[start : start + len(option)]):
                    break
                yield
            else:
                return option
        return ""

    def take(self, *options: str) -> Reading[str]:
        option = yield from self.sees(*options)
        self._at += len(option)
        return option

    def span(self, characters: str, offset: int = 0, most: int | None = None) -> Reading[str]:
        """The run of these characters that stands there."""
        size = 0
        while size != most and (one := (yield from self.peek(offset + size))) and one in characters:
            size += 1
        return self._text[self._at + offset : self._at + offset + size]

    def skip(self, characters: str, most: int | None = None) -> Reading[None]:
        size = len((yield from self.span(characters, most=most)))
        self._at += size

    def read(self, *markers: str) -> Reading[tuple[str, str]]:
        """The text up to the first marker, and that marker."""
        pieces: list[str] = []
        marker = yield from self.stream(markers, pieces.append)
        return "".join(pieces), marker

    def stream(self, markers: Sequence[str], emit: Emit) -> Reading[str]:
        """Passes on the text up to the first marker, and takes that marker."""
        return (yield from self._until(tuple(markers), emit, prose=False))

    def prose(self, markers: Sequence[str], emit: Emit) -> Reading[str]:
        """The same, less the whitespace before the marker and what the client has already."""
        return (yield from self._until(tuple(markers), emit, prose=True))

    def _until(self, markers: tuple[str, ...], emit: Emit, prose: bool) -> Reading[str]:
        whole, or_begun = _finders(markers)
        while True:
            found = (whole if self.ended else or_begun).search(self._text, self._at)
            marker = found[0] if found and found[0] in markers else ""
            piece = self._text[self._at : found.start() if found else None]
            if prose and markers and (marker or not self.ended):
                piece = piece.rstrip()
            if news := piece[max(self._known - self._at, 0) :] if prose else piece:
                emit(news)
            self._at = found.end() if found and marker else self._at + len(piece)
            if marker:
                return marker
            if self.ended:
                raise EndOfText
            yield


@lru_cache(maxsize=256)
def _finders(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One finds a marker, and the other also the start of one at the very end."""
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    starts = "|".join(re.escape(marker[:size]) for marker in markers for size in range(1, len(marker))) or "(?!)"
    return re.compile(whole), re.compile(rf"{whole}|(?:{starts})\Z")
