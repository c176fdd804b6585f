"""GLM 4.5 and later. A string stands as it is, and any other value is JSON. Up to 4.6, a newline follows each part.

<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>
"""

from baton.text.tools.arguments import read_tagged
from baton.text.tools.cursor import EndOfText, Reading
from baton.text.tools.formats.base import CallFormat, any_call, one_or_more
from baton.text.tools.grammar import ReplyGrammar
from baton.text.tools.notation import Notation
from baton.text.tools.parser import ReplyParser
from baton.text.tools.use import NAME_CHARACTERS

_KEY, _KEY_END, _VALUE, _VALUE_END, _END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"
_NEWLINE = '"\\n"?'


class GlmFormat(CallFormat):
    marker = "<tool_call>"
    sign = r"<tool_call>NAME\n?<arg_key>KEY</arg_key>"

    def notation(self, grammar: ReplyGrammar) -> Notation:
        return Notation(
            style="bare",
            opening=_NEWLINE,
            closing=grammar.run(_END),
            before_key=grammar.run(_KEY),
            after_key=f"{grammar.run(_KEY_END)} {_NEWLINE} {grammar.run(_VALUE)}",
            after_value=_NEWLINE,
            key_end="<",
            fence=_VALUE_END,
            fence_id=grammar.token(_VALUE_END),
        )

    def calls(self, grammar: ReplyGrammar, arguments: dict[str, str], parallel: bool) -> str:
        return one_or_more(any_call(grammar, arguments), f"{_NEWLINE} {grammar.run(self.marker)}", parallel)

    def read_call(self, reply: ReplyParser) -> Reading[None]:
        name = yield from reply.cursor.span(NAME_CHARACTERS)
        if not (yield from reply.cursor.peek(len(name))):
            raise EndOfText
        schema = reply.start_call(name)
        yield from read_tagged(reply.cursor, reply.arguments, schema, (_KEY, _KEY_END, _VALUE), [_VALUE_END], _END)
