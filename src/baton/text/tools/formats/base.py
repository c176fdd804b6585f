"""What formats share: a reply is a thought, then text, then calls that begin at a marker."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from baton.request.generation import GuideSource
from baton.text.template import Message
from baton.text.tools.cursor import Reading
from baton.text.tools.grammar import ANY_TEXT, ReplyGrammar, literal, without
from baton.text.tools.notation import Notation
from baton.text.tools.parser import ReplyParser, ReplyShape
from baton.text.tools.thoughts import Thought

_NEWLINES_AFTER_THOUGHT = 2  # at most this many part the reasoning from a guided answer


@dataclass(frozen=True)
class Wanted:
    """What a request asks of a reply, beyond its shape."""

    answer: GuideSource | None = None
    must_call: bool = False
    parallel: bool = True
    offered: Collection[str] = ()  # the tools that the model sees in its own format, whether or not it may call them


class CallFormat(ABC):
    marker: str
    sign: str  # a regex that finds this format in a rendered call of NAME with the argument KEY
    thought: Thought | None = None  # if the family has markers of its own
    structure: tuple[str, ...] = ()  # special tokens that the parser needs even in a reply without a guide

    def notation(self, grammar: ReplyGrammar) -> Notation:
        return Notation()

    @abstractmethod
    def calls(self, grammar: ReplyGrammar, arguments: dict[str, str], parallel: bool) -> str:
        """The grammar of all that follows the first marker. `arguments` has a rule for each tool."""

    @abstractmethod
    def read_call(self, reply: ReplyParser) -> Reading[None]:
        """From after the marker to the end of the arguments."""

    def spell(self, calls: Sequence[tuple[str, Any]]) -> str | None:
        """Calls as text, for the formats that have templates which leave them out."""
        return None

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The history as this family's templates want it."""
        return messages

    def reply(self, grammar: ReplyGrammar, shape: ReplyShape, wanted: Wanted) -> str:
        body = grammar.rule(self.answers(grammar, shape, wanted))
        if shape.thinking in ("never", "forbidden"):
            return body
        closing = shape.thought.closing
        thought = grammar.until(grammar.terminal(f"{ANY_TEXT} & {without(closing)}"), closing)
        thought += f" /\\n{{1,{_NEWLINES_AFTER_THOUGHT}}}/?"
        if shape.thinking == "begun":
            return f"{thought} {body}"
        first, *rest = shape.thought.opening_pieces
        opening = f'"\\n"? {grammar.run(first)}'
        return (
            f"({opening if grammar.token(first) else grammar.terminal(opening)} {grammar.run(*rest)} {thought})? {body}"
        )

    def answers(self, grammar: ReplyGrammar, shape: ReplyShape, wanted: Wanted) -> list[str]:
        """What may follow the thought."""
        options = []
        if shape.free_text:
            text = self.text(grammar, shape, [without(self.marker)] if shape.tools or wanted.offered else [])
            options.append(text)
        elif wanted.answer and not wanted.must_call:
            options.append(grammar.part(wanted.answer))
        if shape.tools:
            marker = grammar.until(text, self.marker) if shape.free_text else grammar.run(self.marker)
            options.append(f"{marker} {self.calls(grammar, self.arguments(grammar, shape), wanted.parallel)}")
        return options

    def text(self, grammar: ReplyGrammar, shape: ReplyShape, conditions: list[str]) -> str:
        """Free text in which the parser does not find the start of a thought."""
        if shape.thinking in ("maybe", "forbidden"):
            conditions = [*conditions, f"~(/\\n*/ {literal(shape.thought.opening)} {ANY_TEXT})"]
        return grammar.terminal(" & ".join([ANY_TEXT, *conditions]))

    def arguments(self, grammar: ReplyGrammar, shape: ReplyShape) -> dict[str, str]:
        notation = self.notation(grammar)
        return {name: grammar.part(tool.guide(notation)) for name, tool in shape.tools.items()}

    def read(self, reply: ReplyParser) -> Reading[None]:
        cursor, shape = reply.cursor, reply.shape
        thinks = shape.thinking == "begun"
        if shape.thinking == "maybe":
            newlines = len((yield from cursor.span("\n", most=None if shape.free_text else 1)))
            if thinks := bool((yield from cursor.sees(shape.thought.opening, offset=newlines))):
                cursor.advance(newlines + len(shape.thought.opening))
        if thinks:
            yield from reply.read_thought(shape.thought.closing)
        reply.past_thoughts = True
        yield from cursor.skip("\n", most=_NEWLINES_AFTER_THOUGHT * thinks)
        if shape.tools:
            yield from self.read_answer(reply)
        yield from reply.read_content()

    def read_answer(self, reply: ReplyParser) -> Reading[None]:
        """Returns only if the answer has no calls."""
        if reply.shape.free_text:
            yield from reply.read_content([self.marker])
        elif not (yield from reply.cursor.take(self.marker)):
            return
        while True:
            reply.in_call = True
            yield from self.read_call(reply)
            reply.in_call = False
            yield from self.read_to_next_call(reply)

    def read_to_next_call(self, reply: ReplyParser) -> Reading[None]:
        yield from reply.cursor.read(self.marker)


def any_call(grammar: ReplyGrammar, arguments: dict[str, str], neck: str = "", quote: str = "") -> str:
    """A tool's name, `neck`, and that tool's arguments."""
    return grammar.rule(f"{literal(quote + name + quote)} {neck} {rule}" for name, rule in arguments.items())


def one_or_more(call: str, between: str, parallel: bool) -> str:
    return f"{call} ({between} {call})*" if parallel else call


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """For templates that know no parallel calls: each becomes a turn of its own, followed by its result."""
    turns: list[Message] = []
    position = 0
    while position < len(messages):
        message, position = messages[position], position + 1
        if len(message.get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        results: dict[str, list[Message]] = {}
        while position < len(messages) and messages[position]["role"] == "tool":
            results.setdefault(str(messages[position].get("tool_call_id")), []).append(messages[position])
            position += 1
        for call in message["tool_calls"]:
            turns += [{**message, "tool_calls": [call]}, *results.pop(str(call.get("id")), ())]
            message = {"role": "assistant", "content": ""}
        turns += [result for rest in results.values() for result in rest]
    return turns
