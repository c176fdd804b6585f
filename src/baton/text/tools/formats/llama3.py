"""Llama 3.1 to 3.3. Calls come only at the start of a reply, and the marker is usually left out.

{"name": "weather", "parameters": {"city": "Oslo"}}

Meta also publishes calls that begin with "type": "function", say "arguments", or are spread over lines.
"""

from collections.abc import Collection

from baton.text.template import Message
from baton.text.tools.arguments import read_json
from baton.text.tools.cursor import Cursor, Reading
from baton.text.tools.formats.base import CallFormat, Wanted, any_call, one_call_a_turn, one_or_more
from baton.text.tools.grammar import ANY_TEXT, ReplyGrammar, literal
from baton.text.tools.notation import INDENT, Notation
from baton.text.tools.parser import ReplyParser, ReplyShape
from baton.text.tools.use import NAME_CHARACTERS

_BLANKS = " \t\r\n"
_TYPE = ('"type"', ":", '"function"', ",")
_KEYS = ('"parameters"', '"arguments"')


class Llama3Format(CallFormat):
    marker = "<|python_tag|>"
    sign = r'\{"name": "NAME", "parameters": \{"KEY": "VALUE"'

    def notation(self, grammar: ReplyGrammar) -> Notation:
        return Notation(indented=True)

    def calls(self, grammar: ReplyGrammar, arguments: dict[str, str], parallel: bool) -> str:
        """With the lexemes of JSON, so that a call can compete with a guided answer."""
        comma, colon = f"/,{INDENT}/", "/: ?/"
        kind, function, name = map(literal, ('"type"', '"function"', '"name"'))
        head = f"/\\{{{INDENT}/ ({kind} {colon} {function} {comma})? {name} {colon}"
        neck = grammar.rule([f"{comma} ({' | '.join(map(literal, _KEYS))}) {colon}"])
        function = any_call(grammar, arguments, neck, quote='"')
        call = grammar.rule([f"{head} {function} /{INDENT}\\}}/"])
        return one_or_more(call, r"/;[ \n]?/", parallel)

    def answers(self, grammar: ReplyGrammar, shape: ReplyShape, wanted: Wanted) -> list[str]:
        options = []
        names = shape.tools or wanted.offered
        if shape.free_text:
            openers = f"{literal(self.marker)} | {_opener(names)}"
            options.append(self.text(grammar, shape, [f"~(({openers}) {ANY_TEXT})"] if names else []))
        elif wanted.answer and not wanted.must_call:
            options.append(grammar.part(wanted.answer))
        if not shape.tools:
            return options
        arguments = self.arguments(grammar, shape)
        calls = grammar.rule([self.calls(grammar, arguments, wanted.parallel)])
        options.append(f"{grammar.run(self.marker)} {calls}")
        if not shape.free_text:
            return [*options, calls]
        # To compete with free text, all up to the arguments must be one lexeme.
        first = grammar.rule(f"{grammar.terminal(_opener([name]))} {rule}" for name, rule in arguments.items())
        more = rf"(/;[ \n]?/ {calls})?" if wanted.parallel else ""
        return [*options, f"{first} /{INDENT}\\}}/ {more}"]

    def read_answer(self, reply: ReplyParser) -> Reading[None]:
        reply.in_call = bool((yield from reply.cursor.take(self.marker)))
        if not reply.in_call and (yield from _opening(reply.cursor, reply.shape.tools)) is None:
            return
        while True:
            yield from self.read_call(reply)
            yield from reply.cursor.read(";")
            reply.in_call = True

    def read_call(self, reply: ReplyParser) -> Reading[None]:
        if opening := (yield from _opening(reply.cursor, reply.shape.tools)):
            reply.cursor.advance(opening[1])
            reply.start_call(opening[0])
            yield from reply.cursor.skip(_BLANKS)
            yield from read_json(reply.cursor, reply.arguments)
            reply.in_call = False

    def adapt(self, messages: list[Message]) -> list[Message]:
        return one_call_a_turn(messages)


def _opener(names: Collection[str]) -> str:
    """A terminal for what `_opening` finds."""
    blanks = r"/[ \t\r\n]*/"

    def spaced(*pieces: str) -> str:
        return " ".join(f"{blanks} {literal(piece)}" for piece in pieces)

    name, key = (" | ".join(map(literal, options)) for options in ([f'"{each}"' for each in names], _KEYS))
    head = " ".join([spaced("{"), f"({spaced(*_TYPE)})?", spaced('"name"', ":")])
    return f'{head} {blanks} ({name}) {spaced(",")} {blanks} ({key}) {spaced(":")} " "?'


def _opening(cursor: Cursor, names: Collection[str]) -> Reading[tuple[str, int] | None]:
    """If a call of one of the tools begins here, its name, and the length of all before its arguments."""
    at = 0

    def follow(*steps: str | tuple[str, ...]) -> Reading[bool]:
        nonlocal at
        for step in steps:
            blanks = len((yield from cursor.span(_BLANKS, at)))
            options = (step,) if isinstance(step, str) else step
            if not (found := (yield from cursor.sees(*options, offset=at + blanks))):
                return False
            at += blanks + len(found)
        return True

    if not (yield from follow("{")) or ((yield from follow(_TYPE[0])) and not (yield from follow(*_TYPE[1:]))):
        return None
    if not (yield from follow('"name"', ":", '"')):
        return None
    name = yield from cursor.span(NAME_CHARACTERS, at, most=129)
    if name not in names or not (yield from cursor.sees('"', offset=at + len(name))):
        return None
    at += len(name) + 1
    return (name, at) if (yield from follow(",", _KEYS, ":")) else None
