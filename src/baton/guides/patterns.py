"""Translates a regex into a terminal that matches the same texts as they are spelled inside a quoted string.

It reads what JavaScript's, Python's and Rust's regexes share. Look-aheads become llguidance's `&` and `~`.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from baton.guides.quoting import Quoting
from baton.guides.terminals import either, escaped

_MAX_TERMINAL = 1 << 20  # characters; alternatives that hold assertions repeat what follows them
_CLASSES = {"d": "[0-9]", "D": "[^0-9]", "w": "[0-9A-Za-z_]", "W": "[^0-9A-Za-z_]", "s": r"[\s]", "S": r"[\S]"}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "0": "\0"}
_EVERYTHING = r"[\x{0}-\x{10ffff}]"
_CODE = re.compile(r"[xuU]\{([0-9a-fA-F]+)\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})")
_PROPERTY = re.compile(r"[pP](\{[\w =-]+\}|[A-Z])")
_NAMED_CLASS = re.compile(r"\[:\^?[a-z]+:\]")
_GROUP = re.compile(r"\?(?:(?P<ahead>[=!])|P?<\w+>|(?P<flags>[isu]*)(?P<end>[:)]))")
_QUANTIFIER = re.compile(r"([*+?]|\{\d+(,\d*)?\})\??")
_OPEN_QUANTIFIER = re.compile(r"\{,\d+\}")


@dataclass
class _Asserting:
    """A part of a regex that holds an assertion. Every other part is already a regex, in a `str`."""

    kind: Literal["start", "end", "ahead", "not ahead", "sequence", "either"]
    parts: list["_Asserting | str"]


@lru_cache(maxsize=1024)
def terminal(pattern: str, quoting: Quoting, whole: bool = False, flags: str = "") -> str:
    """Unless `whole`, the pattern may match anywhere in the text. Raises `ValueError`."""
    tree = _Parser(pattern, quoting, flags).read()
    anything = f"{quoting.any_character()}*"
    writer = _PatternWriter(f"/{anything}/")
    if whole and isinstance(tree, str):
        return f"/{tree or '(?:)'}/"
    if whole:
        options = [writer.then(tree, '""', True)]
    elif isinstance(tree, str):
        return f"/{anything}{tree}{anything}/"
    else:
        later = writer.then(tree, writer.anything, False)
        options = [writer.then(tree, writer.anything, True), later and f"/{quoting.any_character()}+/ {later}"]
    return either(option for option in options if option) if any(options) else '("a" & "b")'


@dataclass
class _PatternWriter:
    anything: str

    def then(self, node: _Asserting | str, rest: str, at_start: bool | None) -> str | None:
        """`node` and then `rest`, up to the end of the text; None if that cannot be. `at_start` is None if unknown."""
        if len(rest) > _MAX_TERMINAL:
            raise ValueError("it has too many assertions")
        if isinstance(node, str):
            return f"/{node}/ {rest}" if node else rest
        match node.kind:
            case "start":
                if at_start is None:
                    raise ValueError("it has a ^ in its middle")
                return rest if at_start else None
            case "end":
                return '""' if rest in ('""', self.anything) else f'("" & ({rest}))'
            case "ahead" | "not ahead":
                ahead = self.then(node.parts[0], self.anything, at_start)
                if ahead is None:
                    return None if node.kind == "ahead" else rest
                return f"(({rest}) & {'' if node.kind == 'ahead' else '~'}({ahead}))"
            case "either":
                options = [option for part in node.parts if (option := self.then(part, rest, at_start))]
                return either(options) if options else None
        first_text = next((index for index, part in enumerate(node.parts) if _takes_text(part)), len(node.parts))
        for index, part in reversed(list(enumerate(node.parts))):
            if (written := self.then(part, rest, None if at_start and index > first_text else at_start)) is None:
                return None
            rest = written
        return rest


def _takes_text(node: _Asserting | str) -> bool:
    return isinstance(node, str) or (node.kind in ("sequence", "either") and any(map(_takes_text, node.parts)))


class _Parser:
    def __init__(self, pattern: str, quoting: Quoting, flags: str) -> None:
        self._text, self._at, self._quoting, self._flags = pattern, 0, quoting, flags

    def read(self) -> _Asserting | str:
        tree = self._alternatives()
        if self._at < len(self._text):
            raise ValueError("it has an unmatched )")
        return tree

    def _take(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        self._at += found * len(text)
        return found

    def _match(self, regex: re.Pattern[str]) -> re.Match[str] | None:
        if found := regex.match(self._text, self._at):
            self._at = found.end()
        return found

    def _next(self) -> str:
        if self._at == len(self._text):
            raise ValueError("it ends too early")
        self._at += 1
        return self._text[self._at - 1]

    def _alternatives(self) -> _Asserting | str:
        options = [self._sequence()]
        while self._take("|"):
            options.append(self._sequence())
        if len(options) == 1:
            return options[0]
        plain = [option for option in options if isinstance(option, str)]
        return f"(?:{'|'.join(plain)})" if len(plain) == len(options) else _Asserting("either", options)

    def _sequence(self) -> _Asserting | str:
        parts: list[_Asserting | str] = []
        while self._at < len(self._text) and self._text[self._at] not in "|)":
            part = self._repeated(self._atom())
            if parts and isinstance(part, str) and isinstance(parts[-1], str):
                parts[-1] += part
            elif part:
                parts.append(part)
        return _Asserting("sequence", parts) if len(parts) > 1 else parts[0] if parts else ""

    def _repeated(self, atom: _Asserting | str) -> _Asserting | str:
        if self._match(_OPEN_QUANTIFIER):
            raise ValueError("{,n} means different things to different languages")
        if not (quantifier := self._match(_QUANTIFIER)):
            return atom
        if isinstance(atom, str):
            return f"(?:{atom}){quantifier[1]}"
        if quantifier[1] != "?":
            raise ValueError("it repeats an assertion")
        return _Asserting("either", [atom, ""])

    def _atom(self) -> _Asserting | str:
        if self._take("^") or self._take(r"\A"):
            return _Asserting("start", [])
        if self._take("$") or self._take(r"\z") or self._take(r"\Z"):
            return _Asserting("end", [])
        match one := self._next():
            case "(":
                return self._group()
            case "[":
                one = self._class()
            case ".":
                one = _EVERYTHING if "s" in self._flags else r"[^\n]"
            case "\\":
                one = self._escape()
            case "*" | "+" | "?":
                raise ValueError(f"its {one} has nothing to repeat")
        if len(one) == 1 and not ("i" in self._flags and one.isalpha()):
            return self._quoting.character(one)
        return self._quoting.one_of(one if len(one) > 1 else f"[{escaped(one)}]", "i" in self._flags)

    def _group(self) -> _Asserting | str:
        outer, head = self._flags, self._match(_GROUP)
        if head is None and self._take("?"):
            raise ValueError("it has a look-behind or an unknown kind of group")
        self._flags += (head and head["flags"]) or ""
        if head and head["end"] == ")":
            return ""
        body = self._alternatives()
        self._next()
        self._flags = outer
        if head and head["ahead"]:
            return _Asserting("ahead" if head["ahead"] == "=" else "not ahead", [body])
        return body

    def _escape(self) -> str:
        """One character, or a class in brackets."""
        if code := self._match(_CODE):
            number = int(next(filter(None, code.groups())), 16)
            if number > 0x10FFFF:
                raise ValueError(f"\\{code[0]} is no character")
            return chr(number)
        if name := self._match(_PROPERTY):
            return f"[\\{name[0]}]"
        one = self._next()
        if one == "c":
            return chr(ord(self._next()) % 32)
        if one.isascii() and one.isalnum() and one not in _CLASSES and one not in _CONTROLS:
            raise ValueError(f"it has \\{one}")
        return _CLASSES.get(one) or _CONTROLS.get(one, one)

    def _class(self) -> str:
        if self._take("^]"):
            return _EVERYTHING
        members = ["^"] * self._take("^")
        while not self._take("]"):
            first = self._member()
            if len(first) > 1:
                members.append(first)
            elif not self._text.startswith("-]", self._at) and self._take("-"):
                last = self._member()
                members.append(f"{escaped(first)}-{escaped(last)}" if len(last) == 1 else escaped(first + "-") + last)
            else:
                members.append(escaped(first))
        return f"[{''.join(members)}]"

    def _member(self) -> str:
        if named := self._match(_NAMED_CLASS):
            return named[0]
        if self._take(r"\b"):
            return "\b"
        return self._escape() if self._take("\\") else self._next()
