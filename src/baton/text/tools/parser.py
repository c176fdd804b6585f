"""Splits a reply into reasoning, content and calls as it arrives. The result is the same however the text is cut."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from baton.text.tools.arguments import read_custom_input
from baton.text.tools.cursor import Cursor, EndOfText, Reading
from baton.text.tools.thoughts import Thinking, Thought
from baton.text.tools.use import Tool


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStarted:
    """Comes once for each call, before its arguments."""

    index: int
    name: str
    custom: bool = False  # its arguments are raw text, not JSON


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str


Delta = Content | Reasoning | CallStarted | CallArguments


@dataclass(frozen=True)
class ReplyShape:
    """What a reply can hold. The grammar and the parser are both made from this, so they agree."""

    thought: Thought
    thinking: Thinking = "maybe"
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that may be called
    free_text: bool = True  # False: the content is a guide's match, which is passed on exactly
    written: str | None = None  # a continued message so far: its thought if that is open, and else its answer


class ReplyParser:
    """Reads one reply that was generated under its plan's guide. `read` is its format's way through the text."""

    def __init__(self, shape: ReplyShape, read: Callable[["ReplyParser"], Reading[None]]) -> None:
        self.shape = shape
        self.cursor = Cursor(known=len(shape.written or ""))
        self.in_call = False
        self.in_thought = False
        self.past_thoughts = False  # no more reasoning can come
        self.thoughts = 0  # how many have ended
        self._deltas: list[Delta] = []
        self._calls = 0
        self._custom: tuple[Cursor, Reading[None]] | None = None
        self._reading = read(self)
        self.cursor.add(shape.written or "")

    def feed(self, text: str) -> list[Delta]:
        self.cursor.add(text)
        _resume(self._reading)
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self) -> list[Delta]:
        """Gives up the text that was held back in case it began a marker."""
        self.cursor.ended = True
        return self.feed("")

    def finish_reason(self, reason: str) -> str:
        """The reason to report, given why generation ended. Ask after `finish`."""
        if reason != "stop":
            return reason
        return "length" if self.in_call else "tool_calls" if self._calls else "stop"

    # The rest is for formats.

    def read_thought(self, closing: str) -> Reading[None]:
        self.in_thought = True
        while (yield from self.cursor.peek()).isspace():
            self.cursor.advance(1)
        yield from self.cursor.prose([closing], lambda text: self._deltas.append(Reasoning(text)))
        self.in_thought = False
        self.thoughts += 1

    def read_content(self, markers: Sequence[str] = ()) -> Reading[str]:
        return (yield from self.cursor.prose(markers, lambda text: self._deltas.append(Content(text))))

    def start_call(self, name: str) -> Any:
        """Returns the tool's schema."""
        tool = self.shape.tools.get(name)
        custom = tool is not None and tool.custom
        self._deltas.append(CallStarted(self._calls, name, custom))
        self._calls += 1
        self.in_call, self._custom = True, None
        if custom:
            self._custom = (inner := Cursor()), read_custom_input(inner, self._add_arguments)
        return tool and tool.schema

    def arguments(self, text: str) -> None:
        """Takes JSON."""
        if self._custom is None:
            self._add_arguments(text)
        else:
            self._custom[0].add(text)
            _resume(self._custom[1])

    def _add_arguments(self, text: str) -> None:
        if self._deltas and isinstance(last := self._deltas[-1], CallArguments):
            self._deltas[-1] = CallArguments(last.index, last.text + text)
        else:
            self._deltas.append(CallArguments(self._calls - 1, text))


def _resume(reading: Reading[None]) -> None:
    with suppress(StopIteration, EndOfText):
        next(reading)
