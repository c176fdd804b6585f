"""gpt-oss. A reply is a run of messages, each on a channel, and ends with its answer or with its one call.

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>It rains.
<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}

The recipient may also stand before the channel.
"""

import re

from baton.text.template import Message
from baton.text.tools.arguments import read_json
from baton.text.tools.cursor import Reading
from baton.text.tools.formats.base import CallFormat, Wanted, any_call, one_call_a_turn
from baton.text.tools.grammar import ANY_TEXT, ReplyGrammar, without
from baton.text.tools.parser import ReplyParser, ReplyShape
from baton.text.tools.thoughts import REASONING_KEYS, Thought

_START, _CHANNEL, _TYPE, _BODY, _END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_RECIPIENT = " to=functions."


class HarmonyFormat(CallFormat):
    marker = _CHANNEL
    sign = r"to=functions\.NAME<\|channel\|>commentary"
    thought = Thought((_CHANNEL, "analysis", _BODY), (_END,))
    structure = (_START, _CHANNEL, _TYPE, _BODY, _END)

    def calls(self, grammar: ReplyGrammar, arguments: dict[str, str], parallel: bool) -> str:
        channel = grammar.run(_CHANNEL, "commentary")
        body = grammar.rule([f'(" "? {grammar.run(_TYPE, "json")} | " json")? {grammar.run(_BODY)}'])
        channel_first = f"{channel} {grammar.run(_RECIPIENT)} {any_call(grammar, arguments, body)}"
        return f"{channel_first} | {grammar.run(_RECIPIENT)} {any_call(grammar, arguments, f'{channel} {body}')}"

    def reply(self, grammar: ReplyGrammar, shape: ReplyShape, wanted: Wanted) -> str:
        text = grammar.terminal(f"{ANY_TEXT} & {without(_END)}")
        answer = text if shape.free_text else grammar.part(wanted.answer) if wanted.answer else ""
        if shape.written is not None and shape.thinking != "begun":
            return answer or text
        rest = f"{grammar.until(text, _END)} {grammar.run(_START, 'assistant')}"
        thoughts = "" if shape.thinking == "forbidden" else f"({grammar.run(_CHANNEL, 'analysis', _BODY)} {rest})*"
        last = []
        if not wanted.must_call:
            last.append(
                f'{grammar.run(_CHANNEL, "final")} (" "? {grammar.run(_TYPE, "json")})? {grammar.run(_BODY)} {answer}'
            )
        if shape.tools:
            last.append(self.calls(grammar, self.arguments(grammar, shape), wanted.parallel))
        preamble = f"({grammar.run(_CHANNEL, 'commentary', _BODY)} {rest})?" if shape.tools and shape.free_text else ""
        return f"{rest if shape.thinking == 'begun' else ''} {thoughts} {preamble} {grammar.rule(last)}"

    def read(self, reply: ReplyParser) -> Reading[None]:
        shape = reply.shape
        header = "analysis" if shape.thinking == "begun" else "final" if shape.written is not None else None
        while True:
            if header is None:
                header = yield from self._read_header(reply)
            recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
            if recipient and recipient[1] in shape.tools:
                reply.past_thoughts = True
                reply.start_call(recipient[1])
                yield from self.read_call(reply)
            elif recipient or "analysis" in header:
                yield from reply.read_thought(_END)
            else:
                reply.past_thoughts = True
                yield from reply.read_content([_END] if shape.free_text else [])
            header = None

    def _read_header(self, reply: ReplyParser) -> Reading[str]:
        header, marker = yield from reply.cursor.read(_BODY, _RECIPIENT)
        if marker == _RECIPIENT:
            reply.in_call = bool(reply.shape.tools)
            header += marker + (yield from reply.cursor.read(_BODY))[0]
        return header

    def read_call(self, reply: ReplyParser) -> Reading[None]:
        yield from read_json(reply.cursor, reply.arguments)
        reply.in_call = False

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The template shows only a message's first call, and takes either text or a thought beside it."""
        return one_call_a_turn(list(map(_with_one_text, messages)))


def _with_one_text(message: Message) -> Message:
    if not ("tool_calls" in message and message["content"] and message.get("thinking")):
        return message
    return {**message, "content": "", **dict.fromkeys(REASONING_KEYS, f"{message['thinking']}\n\n{message['content']}")}
