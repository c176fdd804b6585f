"""Hermes, Qwen 2.5 and 3, Granite 4 and SmolLM3.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

import json
from collections.abc import Sequence
from typing import Any

from baton.text.tools.arguments import read_json
from baton.text.tools.cursor import Reading
from baton.text.tools.formats.base import CallFormat, any_call, one_or_more
from baton.text.tools.grammar import ReplyGrammar
from baton.text.tools.parser import ReplyParser


class HermesFormat(CallFormat):
    marker = "<tool_call>"
    sign = r'<tool_call>\s*\{"name": "NAME", "arguments":'

    def calls(self, grammar: ReplyGrammar, arguments: dict[str, str], parallel: bool) -> str:
        call = " ".join([grammar.run("\n"), json_call(grammar, arguments), grammar.run("}\n", "</tool_call>")])
        return one_or_more(call, grammar.run("\n", self.marker), parallel)

    def read_call(self, reply: ReplyParser) -> Reading[None]:
        yield from read_json_call(reply)

    def spell(self, calls: Sequence[tuple[str, Any]]) -> str:
        objects = (json.dumps({"name": name, "arguments": value}, ensure_ascii=False) for name, value in calls)
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)


def json_call(grammar: ReplyGrammar, arguments: dict[str, str]) -> str:
    """A call as a JSON object, without its closing brace."""
    neck = grammar.run(', "arguments": ')
    return " ".join([grammar.run('{"name": '), any_call(grammar, arguments, neck, quote='"')])


def read_json_call(reply: ReplyParser) -> Reading[None]:
    yield from reply.cursor.read('"name": "')
    name, _ = yield from reply.cursor.read('", "arguments": ')
    reply.start_call(name)
    yield from read_json(reply.cursor, reply.arguments)
