"""How the characters of a string are spelled between its quotes.

Every terminal allows all the spellings listed here and no other. So "\\u0061" cannot pass as a key that is not "a".
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from baton.guides.terminals import escaped, matches
from baton.text.tools.grammar import literal

_CONTROLS = [*map(chr, range(32)), "\x7f"]
RARE_CONTROLS = frozenset(_CONTROLS) - set("\b\f\n\r\t")


@dataclass(frozen=True, eq=False)
class Quoting:
    quote: str
    spellings: Mapping[str, tuple[str, ...]]  # of the characters that do not just stand for themselves

    def text(self, text: str) -> str:
        """A terminal for exactly this text."""
        if all(len(self.spellings.get(one, ())) < 2 for one in text):
            return literal("".join(self.spellings.get(one, (one,))[0] for one in text))
        return f"/{''.join(map(self.character, text))}/"

    def character(self, one: str) -> str:
        """A regex for one character."""
        return f"(?:{'|'.join(map(escaped, self.spellings[one]))})" if one in self.spellings else escaped(one)

    def one_of(self, members: str, ignore_case: bool = False) -> str:
        """A regex for one character of a class, which is given with its brackets."""
        return _one_of(self, members, "i" if ignore_case else "")

    def any_character(self, rare: bool = True) -> str:
        """Left to itself, a model that wants "\\u00e9" would be steered into one of the `rare` control characters."""
        if not self.spellings:
            return "(?s:.)"
        return self._regex(f"[^{escaped(''.join(self.spellings))}]", set(self.spellings) - _excluded(rare))

    def _regex(self, plain: str, special: set[str]) -> str:
        return f"(?:{'|'.join([plain, *(escaped(way) for one in sorted(special) for way in self.spellings[one])])})"


def _excluded(rare: bool) -> frozenset[str]:
    return frozenset() if rare else RARE_CONTROLS


@lru_cache(maxsize=1024)
def _one_of(quoting: Quoting, members: str, flags: str) -> str:
    special = {one for one in quoting.spellings if matches(f"/{members}/", one)}
    if not special:
        return f"(?{flags}:{members})"
    return quoting._regex(f"(?{flags}:[{members}&&[^{escaped(''.join(quoting.spellings))}]])", special)


_JSON: dict[str, tuple[str, ...]] = {one: (json.dumps(one)[1:-1],) for one in (*_CONTROLS, '"', "\\")}
# Some templates show a model Python strings with raw line breaks, and some with escaped ones.
_PYTHON = _JSON | {"\n": (r"\n", "\n"), "\t": (r"\t", "\t"), '"': (r"\"",), "'": ("'", r"\'")}

RAW = Quoting("", {})
JSON = Quoting('"', _JSON)
PYTHON_DOUBLE = Quoting('"', _PYTHON)
PYTHON_SINGLE = Quoting("'", _PYTHON | {'"': ('"', r"\""), "'": (r"\'",)})
