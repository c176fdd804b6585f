"""Writes terminals of llguidance's Lark, and asks llguidance what they match."""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


def escaped(text: str) -> str:
    """A regex for exactly this text, which is also safe inside a class or between Lark's slashes."""
    return "".join(one if one.isascii() and one.isalnum() else f"\\x{{{ord(one):x}}}" for one in text)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def matches(terminal: str, text: str) -> bool:
    matcher = _compiled(terminal).deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def matches_nothing(terminal: str) -> bool:
    """Raises `ValueError` if the terminal is malformed, or too intricate for llguidance."""
    return _compiled(terminal).is_error()


@lru_cache(maxsize=1024)
def _compiled(terminal: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    # The leading byte makes the first mask ask whether anything at all can follow.
    grammar = f'%llguidance {{"no_forcing": true}}\nstart: T\nT: "x" ({terminal})'
    matcher = LLMatcher(_bytes_as_tokens(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    if matcher.is_error() and "NoExtension" not in matcher.get_error():
        raise ValueError(" ".join(matcher.get_error().split())[-200:])
    matcher.consume_token(ord("x"))
    return matcher


@cache
def _bytes_as_tokens() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte", slices=[])
