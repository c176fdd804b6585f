"""The terminal for a shape of string."""

import re

from baton.guides import patterns
from baton.guides.quoting import RAW, Quoting
from baton.guides.schema.facts import Shape, size_of, values_of
from baton.guides.schema.formats import FORMATS
from baton.guides.terminals import either, matches, matches_nothing

MAX_REPEATS = 1_000_000  # a larger limit on a size is tightened to this
_NAMES_A_CONTROL = re.compile(r"\\[uUxvac0]|[\x00-\x08\x0b\x0e-\x1f\x7f]")


def check_pattern(pattern: str) -> str:
    """Returns it, or raises `ValueError`."""
    try:
        matches_nothing(patterns.terminal(pattern, RAW))
    except ValueError as error:
        raise ValueError(f"{pattern[:60]!r}: {error}") from None
    return pattern


def is_like(text: str, pattern: str) -> bool:
    return matches(patterns.terminal(pattern, RAW), text)


def is_string_of(text: str, shape: Shape) -> bool:
    least, most = size_of(shape)
    return (
        least <= len(text) <= (len(text) if most is None else most)
        and all(text in values for values in values_of(shape, "enum"))
        and not any(text in values for values in values_of(shape, "except"))
        and all(matches(terminal, text) for terminal in _by_regex(shape, RAW))
    )


def listed_strings(shape: Shape) -> list[str] | None:
    """All of its strings, if it has an `enum`."""
    enums = values_of(shape, "enum")
    return [text for text in enums[0] if is_string_of(text, shape)] if enums else None


def has_strings(shape: Shape) -> bool:
    """Raises `ValueError` if llguidance cannot tell."""
    if (listed := listed_strings(shape)) is not None:
        return bool(listed)
    least, most = size_of(shape)
    if least > min(MAX_REPEATS if most is None else most, MAX_REPEATS):
        return False
    return all(fact.name in ("least", "most", "unknown") for fact in shape) or not matches_nothing(content(shape, RAW))


def content(shape: Shape, quoting: Quoting) -> str:
    """What stands between the quotes."""
    if (listed := listed_strings(shape)) is not None:
        return either(map(quoting.text, listed))
    least, most = size_of(shape)
    rare = any(_NAMES_A_CONTROL.search(pattern) for pattern in values_of(shape, "like"))
    count = "*" if (least, most) == (0, None) else f"{{{least},{'' if most is None else min(most, MAX_REPEATS)}}}"
    excluded = [f"~{either(map(quoting.text, values))}" for values in values_of(shape, "except") if values]
    return f"({' & '.join([f'/{quoting.any_character(rare)}{count}/', *_by_regex(shape, quoting), *excluded])})"


def _by_regex(shape: Shape, quoting: Quoting) -> list[str]:
    return [
        *(f"({patterns.terminal(pattern, quoting)})" for pattern in values_of(shape, "like")),
        *(f"~({patterns.terminal(pattern, quoting)})" for pattern in values_of(shape, "unlike")),
        *(f"({patterns.terminal(FORMATS[name], quoting, whole=True)})" for name in values_of(shape, "format")),
    ]
