"""LFM2 and LFM2.5: a Python list of calls.

<|tool_call_start|>[weather(city="Oslo", metric=True)]<|tool_call_end|>
"""

import json
from collections.abc import Sequence
from typing import Any

from baton.text.tools.arguments import read_literal
from baton.text.tools.cursor import Reading
from baton.text.tools.formats.base import CallFormat, any_call, one_or_more
from baton.text.tools.grammar import ReplyGrammar
from baton.text.tools.notation import Notation
from baton.text.tools.parser import ReplyParser

_END = "<|tool_call_end|>"
_COMMA = "/, ?/"


class Lfm2Format(CallFormat):
    marker = "<|tool_call_start|>"
    sign = r"<\|tool_call_start\|>\[NAME\(KEY="

    def notation(self, grammar: ReplyGrammar) -> Notation:
        return Notation(style="python", opening='"("', separator=_COMMA, closing='")"', after_key='"="', key_end="=")

    def calls(self, grammar: ReplyGrammar, arguments: dict[str, str], parallel: bool) -> str:
        return f'"[" {one_or_more(any_call(grammar, arguments), _COMMA, parallel)} "]" {grammar.run(_END)}'

    def read_call(self, reply: ReplyParser) -> Reading[None]:
        head, _ = yield from reply.cursor.read("(")
        reply.start_call(head.lstrip("[ "))
        yield from read_literal(reply.cursor, reply.arguments, "=")

    def read_to_next_call(self, reply: ReplyParser) -> Reading[None]:
        yield from reply.cursor.read(",")

    def spell(self, calls: Sequence[tuple[str, Any]]) -> str:
        return f"{self.marker}[{', '.join(f'{name}({_keywords(value)})' for name, value in calls)}]{_END}"


def _keywords(arguments: Any) -> str:
    if not isinstance(arguments, dict):
        return str(arguments)
    return ", ".join(f"{key}={_value(value)}" for key, value in arguments.items())


def _value(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
