"""The grammar of a call of a custom tool, whose one argument is a string that follows the tool's own grammar."""

import json
import re
from graphlib import CycleError, TopologicalSorter

from baton.guides import patterns
from baton.guides.quoting import JSON, PYTHON_DOUBLE, PYTHON_SINGLE, RAW, Quoting
from baton.guides.schema.rules import Rules
from baton.guides.schema.spelling import Spelling
from baton.guides.terminals import escaped, matches_nothing
from baton.request.generation import GuideSource
from baton.text.tools.grammar import literal
from baton.text.tools.notation import CUSTOM_ARGUMENT, Notation

_PIECE = re.compile(
    r"""^[ \t]*[?!]?(?P<defined>[A-Za-z_][\w-]*)(?:\.-?\d+)?[ \t]*:
    |(?P<skip>(?://|\#)[^\n]*|->[ \t]*[a-z_][\w-]*|[ \t\r]+|\n\s*(?=\|))
    |"(?P<low>(?:\\.|[^"\\\n])+)"[ ]*\.\.[ ]*"(?P<high>(?:\\.|[^"\\\n])+)"
    |"(?P<text>(?:\\.|[^"\\\n])*)"(?P<any_case>i\b)?
    |/(?P<regex>(?:\\.|[^/\\])+)/(?P<flags>[imslu]*)
    |%import[ ]+common(?P<imports>[^\n#/]*)
    |(?P<name>[A-Za-z_][\w-]*)
    |(?P<plain>%ignore\b|~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)?|\{[\d, ]+\}|[\n|()\[\]?*+])""",
    re.VERBOSE | re.MULTILINE,
)
# Those of Lark's common terminals that hold a character which a quoted string escapes.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#.*",
    "SQL_COMMENT": r"--.*",
    "CPP_COMMENT": r"//.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
}


def custom_call(source: GuideSource, notation: Notation) -> str:
    """Raises `ValueError`."""
    if source.kind == "regex" and matches_nothing(patterns.terminal(source.text, RAW, whole=True)):
        raise ValueError("no text matches it")
    rules = Rules()
    spelling = Spelling(notation, rules)
    quotings = {"json": [JSON], "python": [PYTHON_DOUBLE, PYTHON_SINGLE]}.get(notation.style, [RAW])
    value = " | ".join(_value(source, quoting, notation, spelling, rules) for quoting in quotings)
    member = f"{spelling.key(CUSTOM_ARGUMENT, argument=True)} ({value}) {notation.after_value}"
    rules.define("start", [rules.in_order(spelling.arguments, [member], None, 1, 1)])
    return "\n".join(rules.lines)


def _value(source: GuideSource, quoting: Quoting, notation: Notation, spelling: Spelling, rules: Rules) -> str:
    """The input, with its quotes or fences."""
    if source.kind == "regex":
        text, is_terminal = patterns.terminal(source.text, quoting, whole=True), True
    else:
        text, is_terminal = _Requoted(source.text, quoting).written(rules)
    quote, opening = literal(quoting.quote), spelling.fence if notation.style == "fenced" else ""
    if quoting is not RAW:
        return rules.terminal(f"{quote} ({text}) {quote}") if is_terminal else f"{quote} {text} {quote}"
    if is_terminal:
        return f"{opening} {spelling.fenced(text)}"
    return f"{opening} {text} {literal(notation.padding + notation.fence) if notation.padding else spelling.fence}"


class _Requoted:
    """A Lark grammar with each of its literals and regexes spelled as inside a quoted string."""

    def __init__(self, grammar: str, quoting: Quoting) -> None:
        self._quoting = quoting
        self._pieces: list[tuple[bool, str]] = []  # each says whether it is a name
        self._uses: dict[str, set[str]] = {}
        self._ignores = False
        used: set[str] = set()
        at = 0
        while at < len(grammar):
            if not (piece := _PIECE.match(grammar, at)):
                raise ValueError(f"a custom tool's grammar cannot hold {grammar[at : at + 20]!r}")
            at = piece.end()
            if name := piece["defined"]:
                used = self._uses.setdefault(name, set())
                self._pieces += [(True, name), (False, ":")]
            elif name := piece["name"]:
                used.add(name)
                self._pieces.append((True, name))
            elif piece["imports"] is not None:
                self._import(piece["imports"])
            elif piece["skip"] is None:
                self._ignores |= piece["plain"] == "%ignore"
                self._pieces.append((False, piece["plain"] or self._terminal(piece)))

    def written(self, rules: Rules) -> tuple[str, bool]:
        """What stands for the grammar, and whether that is a terminal.

        The lexer never backs up: after /.+/ it takes the backslash of a "\\n" for that of a "\\t", and is stuck.
        So a grammar without recursion becomes one terminal.
        """
        try:
            TopologicalSorter(self._uses).prepare()
            regular = not self._ignores
        except CycleError:
            regular = False
        names = {text: text for is_name, text in self._pieces if is_name}
        if regular:
            names = {name: rules.name().upper() for name in names}
        grammar = " ".join(names[text] if is_name else text for is_name, text in self._pieces).replace("\n ", "\n")
        if regular:
            rules.lines.append(grammar)
            return names["start"], True
        return rules.rule(f"%lark {{\n{grammar}\n}}"), False

    def _import(self, text: str) -> None:
        names = re.findall(r"\w+", text)
        for name, alias in [(names[0], names[-1])] if "->" in text else zip(names, names, strict=True):
            if name in _COMMON:
                self._pieces += [(True, alias), (False, f": {self._regex(_COMMON[name])}")]
            else:
                self._pieces += [(False, f"%import common.{name} ->"), (True, alias)]
            self._pieces.append((False, "\n"))

    def _terminal(self, piece: re.Match[str]) -> str:
        if piece["regex"]:
            return self._regex(piece["regex"], piece["flags"])
        if piece["low"]:
            return self._regex(f"[{escaped(_unquoted(piece['low']))}-{escaped(_unquoted(piece['high']))}]")
        text = _unquoted(piece["text"])
        return self._regex(escaped(text), "i") if piece["any_case"] else self._quoting.text(text)

    def _regex(self, regex: str, flags: str = "") -> str:
        return patterns.terminal(regex, self._quoting, whole=True, flags=flags)


def _unquoted(text: str) -> str:
    as_json = re.sub(r"\\(?:x([0-9a-fA-F]{2})|.)", lambda found: rf"\u00{found[1]}" if found[1] else found[0], text)
    return str(json.loads(f'"{as_json}"', strict=False))
