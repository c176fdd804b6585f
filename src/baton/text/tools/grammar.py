"""Writes the one grammar that holds a reply to its reasoning, its answer's guide and its tools' schemas."""

import json
import re
from collections.abc import Iterable

from baton.request.generation import GuideSource
from baton.text.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"


class ReplyGrammar:
    """In llguidance's Lark. Its lexer is greedy and never backs up, so free text must exclude what ends it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._added = tokenizer.added_tokens
        self.spaced = tokenizer.strips_leading_space  # SentencePiece puts a space after a special token
        self._rules: list[str] = []
        self._parts: list[GuideSource] = []
        self.tokens: dict[str, int] = {}  # the markers that are written as one token

    def source(self, start: str) -> GuideSource:
        return GuideSource("grammar", "\n".join([f"start: {start}", *self._rules]), tuple(self._parts))

    def part(self, source: GuideSource) -> str:
        self._parts.append(source)
        return f"@part{len(self._parts) - 1}"

    def rule(self, options: Iterable[str]) -> str:
        return self._define("rule", " | ".join(options))

    def terminal(self, expression: str) -> str:
        return self._define("TEXT", expression)

    def token(self, marker: str) -> int | None:
        if marker in self._added and re.fullmatch(r"<.+>|\[.+\]", marker):
            self.tokens[marker] = self._added[marker]
        return self.tokens.get(marker)

    def run(self, *pieces: str) -> str:
        """Each piece is one lexeme, and one token where the tokenizer has an added token of that name."""
        return " ".join(literal(piece) if (token := self.token(piece)) is None else f"<[{token}]>" for piece in pieces)

    def until(self, text: str, marker: str) -> str:
        """The terminal `text`, which must not hold `marker`, and then that marker."""
        if self.token(marker) is not None:
            return f"{text} {self.run(marker)}"
        return self._define("rule", f"{text} {literal(marker)}", "[lazy]")

    def _define(self, prefix: str, body: str, attributes: str = "") -> str:
        name = f"{prefix}{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark refuses a raw DEL


def without(marker: str) -> str:
    """To be joined with `&`: alone it would also match what is not UTF-8."""
    return f"~({ANY_TEXT} {literal(marker)} {ANY_TEXT})"
