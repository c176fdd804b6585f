"""Gemma 4. Keys are bare, and a string stands as it is between two quote tokens.

<|channel>thought
...<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>
"""

from baton.text.template import Message
from baton.text.tools.arguments import read_literal
from baton.text.tools.cursor import Reading
from baton.text.tools.formats.base import CallFormat, any_call, one_or_more
from baton.text.tools.grammar import ReplyGrammar
from baton.text.tools.notation import Notation
from baton.text.tools.parser import ReplyParser
from baton.text.tools.thoughts import Thought

_QUOTE = '<|"|>'


class Gemma4Format(CallFormat):
    marker = "<|tool_call>"
    sign = r"<\|tool_call>call:NAME\{KEY:"
    thought = Thought(("<|channel>", "thought"), ("<channel|>",), "\n")

    def notation(self, grammar: ReplyGrammar) -> Notation:
        return Notation(style="fenced", fence=_QUOTE, fence_id=grammar.token(_QUOTE))

    def calls(self, grammar: ReplyGrammar, arguments: dict[str, str], parallel: bool) -> str:
        call = f"{grammar.run('call:')} {any_call(grammar, arguments)} {grammar.run('<tool_call|>')}"
        return one_or_more(call, grammar.run(self.marker), parallel)

    def read_call(self, reply: ReplyParser) -> Reading[None]:
        head, _ = yield from reply.cursor.read("{")
        reply.start_call(head.removeprefix("call:"))
        yield from read_literal(reply.cursor, reply.arguments, ":", _QUOTE)

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The templates put a message's text after the results of its calls, and then close the model's turn."""
        adapted = []
        for message in messages:
            if "tool_calls" in message and message["content"].strip():
                adapted.append({"role": "assistant", "content": message["content"]})
                message = {**message, "content": ""}
            adapted.append(message)
        return adapted
