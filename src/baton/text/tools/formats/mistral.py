"""Mistral's two formats. Its reasoning models think between [THINK] and [/THINK].

[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}                                Small 3.2 and later
[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]         Nemo and earlier
"""

import hashlib
import re

from baton.text.template import Message
from baton.text.tools.arguments import read_json
from baton.text.tools.cursor import Reading
from baton.text.tools.formats.base import CallFormat, any_call, one_or_more
from baton.text.tools.formats.hermes import json_call, read_json_call
from baton.text.tools.grammar import ReplyGrammar
from baton.text.tools.parser import ReplyParser
from baton.text.tools.thoughts import Thought

_ID = "[A-Za-z0-9]{9}"  # the templates refuse any other. One that the model writes is dropped, since it may repeat


class MistralFormat(CallFormat):
    marker = "[TOOL_CALLS]"
    sign = r"\[TOOL_CALLS\]NAME(\[CALL_ID\]\w+)?\[ARGS\]"
    thought = Thought(("[THINK]",), ("[/THINK]",))

    def calls(self, grammar: ReplyGrammar, arguments: dict[str, str], parallel: bool) -> str:
        call_id = f"({grammar.run('[CALL_ID]')} /{_ID}/)?" if grammar.token("[CALL_ID]") else ""
        call = any_call(grammar, arguments, f"{call_id} {grammar.run('[ARGS]')}")
        return one_or_more(call, grammar.run(self.marker), parallel)

    def read_call(self, reply: ReplyParser) -> Reading[None]:
        head, _ = yield from reply.cursor.read("[ARGS]")
        reply.start_call(head.partition("[")[0])
        yield from read_json(reply.cursor, reply.arguments)

    def adapt(self, messages: list[Message]) -> list[Message]:
        return list(map(_with_short_ids, messages))


class MistralListFormat(MistralFormat):
    sign = r'\[TOOL_CALLS\] ?\[\{"name": "NAME"'

    def calls(self, grammar: ReplyGrammar, arguments: dict[str, str], parallel: bool) -> str:
        call = f'{json_call(grammar, arguments)} /, "id": "{_ID}"/? "}}"'
        calls = one_or_more(call, '", "', parallel)
        return f'{"/ ?/" if grammar.spaced else ""} "[" {calls} "]"'

    def read_call(self, reply: ReplyParser) -> Reading[None]:
        yield from read_json_call(reply)

    def read_to_next_call(self, reply: ReplyParser) -> Reading[None]:
        yield from reply.cursor.read("}, ")


def _with_short_ids(message: Message) -> Message:
    if "tool_calls" in message:
        calls = [{**call, "id": _short_id(call.get("id"))} for call in message["tool_calls"]]
        return {**message, "tool_calls": calls}
    if message["role"] == "tool":
        return {**message, "tool_call_id": _short_id(message.get("tool_call_id"))}
    return message


def _short_id(call_id: object) -> str:
    text = str(call_id)
    return text if re.fullmatch(_ID, text) else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
