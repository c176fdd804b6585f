"""How strings, keys and constants are spelled in a notation."""

import json
from collections.abc import Callable, Collection

from baton.guides.quoting import JSON, PYTHON_DOUBLE, PYTHON_SINGLE, RAW, Quoting
from baton.guides.schema.rules import Brackets, Rules
from baton.guides.terminals import either
from baton.text.tools.grammar import ANY_TEXT, literal, without
from baton.text.tools.notation import BARE_OPENINGS, BARE_SCALARS, INDENT, Notation

Content = Callable[[Quoting], str]  # the terminal for what stands between the quotes

_SPACE = " ?"
_UNLISTED_KEY = r"/([A-Za-z0-9_.$@\/-]|[^\x00-\x7f])+/"


class Spelling:
    def __init__(self, notation: Notation, rules: Rules) -> None:
        self.notation, self._rules = notation, rules
        self._quotings = (PYTHON_DOUBLE, PYTHON_SINGLE) if notation.style == "python" else (JSON,)
        inside = INDENT if notation.indented else ""
        comma = f"/,{inside or _SPACE}/"
        self.array, self.object = (Brackets(f"/\\{a}{inside}/", comma, f"/{inside}\\{b}/") for a, b in ("[]", "{}"))
        self.colon = f"/:{_SPACE}/"
        own = Brackets(notation.opening, notation.separator, notation.closing)
        self.arguments = own if notation.closing else self.object

    def constant(self, value: bool | None, argument: bool) -> str:
        style = self.notation.style
        pythons = style == "python" or (style == "bare" and argument) or (style == "fenced" and value is None)
        return either(map(literal, [json.dumps(value), *[repr(value)] * pythons]))

    def string(self, content: Content) -> str:
        if self.notation.style != "fenced":
            quoted = (f"{literal(each.quote)} ({content(each)}) {literal(each.quote)}" for each in self._quotings)
            return self._rules.terminal(" | ".join(quoted))
        return f"{self.fence} {self.fenced(content(RAW))}"

    def bare_string(self, content: str, kinds: Collection[str]) -> str:
        """It is nothing that a reader would take for one of the other `kinds`."""
        others = [f"/{regex}/" for kind, regex in BARE_SCALARS.items() if kind in kinds]
        others += [f"{literal(opening)} {ANY_TEXT}" for kind, opening in BARE_OPENINGS.items() if kind in kinds]
        return self.fenced(f"({content}) & ~{either(others)}" if others else content)

    def fenced(self, content: str) -> str:
        """Text and then the fence. The lexer is greedy and never backs up, so a fence of text joins the terminal."""
        notation = self.notation
        text = self._rules.terminal(f"({content}) & {without(notation.fence)}")
        if notation.padding:
            padding = literal(notation.padding)
            text = f"({text} {padding} | {text} & ~({ANY_TEXT} {padding}))"
        if notation.fence_id is None:
            return self._rules.terminal(f"{text} {self.fence}")
        return f"{self._rules.terminal(text)} {self.fence}"

    @property
    def fence(self) -> str:
        return literal(self.notation.fence) if self.notation.fence_id is None else f"<[{self.notation.fence_id}]>"

    @property
    def padded_fence(self) -> str:
        padding = self.notation.padding
        return self._rules.terminal(f"{literal(padding)}? {self.fence}") if padding else self.fence

    def key(self, key: str, argument: bool) -> str | None:
        """With what stands between it and its value. None if the notation has no way to write it."""
        if self.notation.style == "fenced":
            plain = key[:1].strip() and not any(one in key for one in ":<}")
            return f"{literal(key) if plain else self.string(lambda quoting: quoting.text(key))} {self.colon}"
        if not (argument and self.notation.key_end):
            return f"{self.string(lambda quoting: quoting.text(key))} {self.colon}"
        if not key[:1].strip() or key[0] == ")" or self.notation.key_end in key:
            return None
        return f"{self.notation.before_key} {literal(key)} {self.notation.after_key}"

    def unlisted_key(self, content: Content, argument: bool) -> str:
        if self.notation.style == "fenced":
            return (
                f"({self._rules.terminal(f'{content(RAW)} & {_UNLISTED_KEY}')} | {self.string(content)}) {self.colon}"
            )
        if not (argument and self.notation.key_end):
            return f"{self.string(content)} {self.colon}"
        key = self._rules.terminal(f"{content(RAW)} & {_UNLISTED_KEY}")
        return f"{self.notation.before_key} {key} {self.notation.after_key}"
