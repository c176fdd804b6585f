"""Splits a reply into reasoning, content and calls as it arrives. The result is the same however the text is cut."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from baton.text.tools.formats import CallFormat

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
NEWLINES_AFTER_THINKING = 2  # at most this many part the reasoning from a guided answer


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
Thinking = Literal["never", "maybe", "begun"]  # "begun": the prompt ends with <think>


@dataclass(frozen=True)
class ReplyShape:
    """What a reply can hold. The grammar and the parser are both made from this, so they agree."""

    thinking: Thinking = "maybe"
    calls: CallFormat | None = None
    names: tuple[str, ...] = ()  # of the tools that may be called
    free_text: bool = True  # False: the content is a guide's match, which is passed on exactly

    def openers(self) -> list[str]:
        """What starts the first call. No other text is ever taken for a call."""
        if self.calls is None:
            return []
        if not self.calls.bare:
            return [self.calls.marker]
        head, neck = "".join(self.calls.head), "".join(self.calls.neck)
        return [self.calls.marker, *(head + self.calls.spell_name(name) + neck for name in self.names)]

    @property
    def calls_follow_text(self) -> bool:
        return self.calls is not None and self.free_text and not self.calls.bare


class ReplyParser:
    """Reads one reply that was generated under its plan's guide, which fixes the spelling of calls.

    Each state consumes what it can of `_text`, and returns whether it handed over to another state.
    """

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._text = ""  # received and not yet passed on
        self._ended = False
        self._deltas: list[Delta] = []
        self._calls = 0
        self._in_call = False
        self._arguments = _ObjectScanner()
        first = {"never": self._answer, "maybe": self._before_reasoning, "begun": self._reasoning_start}
        self._state: Callable[[], bool] = first[shape.thinking]

    def feed(self, text: str) -> list[Delta]:
        self._text += text
        while self._state():
            pass
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self) -> list[Delta]:
        """Gives up the text that was held back in case it began a marker."""
        self._ended = True
        return self.feed("")

    def finish_reason(self, reason: str) -> str:
        """The reason to report, given why generation ended. Ask after `finish`."""
        if reason != "stop":
            return reason
        return "length" if self._in_call else "tool_calls" if self._calls else "stop"

    def _go(self, state: Callable[[], bool], skip: int = 0) -> bool:
        self._state, self._text = state, self._text[skip:]
        return True

    def _before_reasoning(self) -> bool:
        text = self._text.lstrip("\n") if self._shape.free_text else self._text
        if text.startswith(THINK_OPEN):
            return self._go(self._reasoning_start, self._text.index(THINK_OPEN) + len(THINK_OPEN))
        return (self._ended or not THINK_OPEN.startswith(text)) and self._go(self._answer)

    def _reasoning_start(self) -> bool:
        self._text = self._text.lstrip()
        return bool(self._text) and self._go(self._reasoning)

    def _reasoning(self) -> bool:
        return self._pass_until(THINK_CLOSE, Reasoning) and self._go(self._after_reasoning, len(THINK_CLOSE))

    def _after_reasoning(self) -> bool:
        newlines = len(self._text) - len(self._text.lstrip("\n"))
        if newlines == len(self._text) < NEWLINES_AFTER_THINKING and not self._ended:
            return False
        return self._go(self._answer, min(newlines, NEWLINES_AFTER_THINKING))

    def _answer(self) -> bool:
        openers = self._shape.openers()
        if self._text.startswith(tuple(openers)):
            return self._start_calls()
        undecided = not self._ended and any(opener.startswith(self._text) for opener in openers)
        return not undecided and self._go(self._content)

    def _content(self) -> bool:
        if self._shape.calls and self._shape.calls_follow_text:
            return self._pass_until(self._shape.calls.marker, Content) and self._start_calls()
        self._pass(len(self._text), Content)
        return False

    def _start_calls(self) -> bool:
        self._in_call = True
        return self._go(self._call_head)

    def _call_head(self) -> bool:
        """`_text` holds all since the last call's arguments, and the name is what stands last before the neck."""
        spelling = self._shape.calls
        assert spelling is not None
        before, neck, _ = self._text.partition("".join(spelling.neck))
        if not neck:
            self._in_call = self._in_call or "".join(spelling.between) in before
            return False
        name = re.split(r'["\]]', before.removesuffix('"'))[-1]
        self._deltas.append(CallStarted(self._calls, name))
        self._calls += 1
        self._in_call = True
        return self._go(self._call_arguments, len(before) + len(neck))

    def _call_arguments(self) -> bool:
        end = self._arguments.find_end(self._text)
        self._pass(len(self._text) if end is None else end, lambda text: CallArguments(self._calls - 1, text))
        self._in_call = end is None
        return end is not None and self._go(self._call_head)

    def _pass_until(self, marker: str, delta: Callable[[str], Delta]) -> bool:
        """Passes on the text before `marker`, less the whitespace next to it. True once `_text` starts with it."""
        before, found, after = self._text.partition(marker)
        if found:
            self._pass(len(before.rstrip()), delta)
            self._text = found + after
        elif self._ended:
            self._pass(len(before), delta)
        else:
            held = next(size for size in reversed(range(len(marker))) if before.endswith(marker[:size]))
            self._pass(len(before[: len(before) - held].rstrip()), delta)
        return bool(found)

    def _pass(self, size: int, delta: Callable[[str], Delta]) -> None:
        if size:
            self._deltas.append(delta(self._text[:size]))
            self._text = self._text[size:]


class _ObjectScanner:
    """Finds where a JSON object ends, in text that comes in pieces. It is then ready for the next object."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def find_end(self, text: str) -> int | None:
        for position, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return position + 1
        return None
