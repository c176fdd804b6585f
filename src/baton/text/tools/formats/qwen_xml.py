"""Qwen3-Coder, Qwen3.5 and later, and Nemotron 3. A string stands as it is, and any other value is JSON.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from baton.text.tools.arguments import read_tagged
from baton.text.tools.cursor import Reading
from baton.text.tools.formats.base import CallFormat, any_call, one_or_more
from baton.text.tools.grammar import ReplyGrammar, literal
from baton.text.tools.notation import Notation
from baton.text.tools.parser import ReplyParser

_KEY, _KEY_END, _VALUE_END, _END = "<parameter=", ">\n", "</parameter>", "</function>"


class QwenXmlFormat(CallFormat):
    marker = "<tool_call>"
    sign = r"<tool_call>\s*<function=NAME>\s*<parameter=KEY>"

    def notation(self, grammar: ReplyGrammar) -> Notation:
        return Notation(
            style="bare",
            closing=literal(_END),
            before_key=literal(_KEY),
            after_key=literal(_KEY_END),
            after_value=literal("\n"),
            key_end=">",
            fence=_VALUE_END,
            padding="\n",
        )

    def calls(self, grammar: ReplyGrammar, arguments: dict[str, str], parallel: bool) -> str:
        function = any_call(grammar, arguments, literal(_KEY_END))
        call = " ".join([literal("\n<function="), function, grammar.run("\n", "</tool_call>")])
        newlines = r"/\n{1,2}/"
        return f"{one_or_more(call, f'{newlines} {grammar.run(self.marker)}', parallel)} {newlines}?"

    def read_call(self, reply: ReplyParser) -> Reading[None]:
        yield from reply.cursor.read("<function=")
        name, _ = yield from reply.cursor.read(_KEY_END)
        schema = reply.start_call(name)
        yield from read_tagged(
            reply.cursor, reply.arguments, schema, (_KEY, _KEY_END, ""), [f"\n{_VALUE_END}", _VALUE_END], _END
        )
