"""Builds the one grammar that holds a reply to its reasoning block, its answer's guide and its tools' schemas."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from baton.request.generation import GuideSource
from baton.text.tokenizer import Tokenizer
from baton.text.tools.formats import GENERIC, MISTRAL, CallFormat, native_format
from baton.text.tools.parser import NEWLINES_AFTER_THINKING, THINK_CLOSE, THINK_OPEN, ReplyParser, ReplyShape, Thinking
from baton.text.tools.use import ToolUse

_ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class ReplyPlan:
    guide: GuideSource | None
    visible_ids: frozenset[int]  # special tokens whose names the parser must be fed; all others are left out
    shape: ReplyShape

    def parser(self) -> ReplyParser:
        return ReplyParser(self.shape)


def plan_reply(
    tokenizer: Tokenizer, template: str, prompt: str, use: ToolUse | None, answer: GuideSource | None
) -> ReplyPlan:
    """`prompt` is the rendered template. `answer` guides the content, as `response_format` asks."""
    native = native_format(template)
    thinking = _thinking(template, prompt)
    grammar = _Grammar(tokenizer)
    if use is not None and use.mode != "none":
        free_text = answer is None and use.mode == "auto"
        shape = ReplyShape(thinking, native or GENERIC, tuple(use.schemas), free_text)
        guide: GuideSource | None = grammar.with_calls(shape, use, answer)
    elif answer is not None:
        shape = ReplyShape(thinking, free_text=False)
        guide = answer if thinking == "never" else grammar.whole(shape, grammar.part(answer))
    elif use is not None and native is not None:  # the model sees the tools, and must not call them
        shape = ReplyShape(thinking)
        guide = grammar.whole(shape, grammar.text(replace(shape, calls=native, names=tuple(use.schemas))))
    else:
        shape, guide = ReplyShape("begun" if thinking == "begun" else "maybe"), None
    markers = {tokenizer.added_tokens.get(name) for name in (THINK_OPEN, THINK_CLOSE)}
    return ReplyPlan(guide, tokenizer.special_ids & (markers | grammar.token_ids), shape)


def _thinking(template: str, prompt: str) -> Thinking:
    end = prompt[-64:].rstrip()
    if THINK_OPEN not in template and THINK_CLOSE not in template:
        return "never"
    return "begun" if end.endswith(THINK_OPEN) else "never" if end.endswith(THINK_CLOSE) else "maybe"


class _Grammar:
    """Writes llguidance's Lark. Its lexer is greedy and never backs up, so free text must exclude what ends it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._added = tokenizer.added_tokens
        self._spaced = tokenizer.strips_leading_space
        self._rules: list[str] = []
        self._parts: list[GuideSource] = []
        self.token_ids: set[int] = set()

    def whole(self, shape: ReplyShape, body: str) -> GuideSource:
        start = f"({body})"
        if shape.thinking != "never":
            self._rules.append(f"THOUGHT: {_text_without([THINK_CLOSE])}")
            thought = self._until("THOUGHT", THINK_CLOSE, "thought")
            thought += f" /\\n{{1,{NEWLINES_AFTER_THINKING}}}/?"
            start = (
                f"{thought} {start}" if shape.thinking == "begun" else f"({self._run([THINK_OPEN])} {thought})? {start}"
            )
        return GuideSource("grammar", "\n".join([f"start: {start}", *self._rules]), tuple(self._parts))

    def part(self, source: GuideSource) -> str:
        self._parts.append(source)
        return f"@part{len(self._parts) - 1}"

    def text(self, shape: ReplyShape) -> str:
        """Free text in which the parser finds neither a call nor the start of reasoning."""
        anywhere = shape.openers() if shape.calls_follow_text else []
        terminal = _text_without(anywhere)
        if not anywhere:
            terminal += f" & ~(({' | '.join(map(_literal, shape.openers()))}) {_ANY_TEXT})"
        if shape.thinking == "maybe":
            terminal += f" & ~(/\\n*/ {_literal(THINK_OPEN)} {_ANY_TEXT})"
        self._rules.append(f"TEXT: {terminal}")
        return "TEXT"

    def with_calls(self, shape: ReplyShape, use: ToolUse, answer: GuideSource | None) -> GuideSource:
        spelling = shape.calls
        assert spelling is not None
        arguments = {name: self.part(GuideSource("json_schema", text)) for name, text in use.schemas.items()}
        self._rules.append(f"call: {self._any_call(spelling, arguments, fused=False)}")
        more = f"({self._run(spelling.between)} call)*" if use.parallel else ""
        space = '" "?' if spelling is MISTRAL and self._spaced else ""  # SentencePiece puts one after a special token
        after_marker = f"{space} {self._run(spelling.lead)} call {more} {self._run(spelling.end)}"

        options = [self.text(shape)] if shape.free_text else []
        if shape.calls_follow_text:
            options.append(f"{self._until('TEXT', spelling.marker, 'preamble')} {after_marker}")
        else:
            options.append(f"{self._run([spelling.marker])} {after_marker}")
        if spelling.bare:
            options.append(f"({self._any_call(spelling, arguments, fused=shape.free_text)}) {more}")
        if answer is not None and use.mode == "auto":
            options.append(self.part(answer))
        return self.whole(shape, " | ".join(options))

    def _any_call(self, spelling: CallFormat, arguments: dict[str, str], fused: bool) -> str:
        """To compete with free text an opener must be one lexeme; to compete with JSON, the same lexemes as JSON."""
        calls = []
        for name, schema in arguments.items():
            opener = [*spelling.head, spelling.spell_name(name), *spelling.neck]
            calls.append(f"{self._run([''.join(opener)] if fused else opener)} {schema} {self._run(spelling.tail)}")
        return " | ".join(calls)

    def _until(self, terminal: str, marker: str, rule: str) -> str:
        """Text that matches `terminal`, and then `marker`."""
        if marker in self._added:
            return f"{terminal} {self._run([marker])}"
        self._rules.append(f"{rule}[lazy]: {terminal} {_literal(marker)}")
        return rule

    def _run(self, pieces: Iterable[str]) -> str:
        written = []
        for piece in pieces:
            if piece in self._added and re.fullmatch(r"<.+>|\[.+\]", piece):
                self.token_ids.add(self._added[piece])
                written.append(f"<[{self._added[piece]}]>")
            else:
                written.append(_literal(piece))
        return " ".join(written)


def _literal(text: str) -> str:
    return json.dumps(text)


def _text_without(markers: Sequence[str]) -> str:
    return " & ".join([_ANY_TEXT, *(f"~({_ANY_TEXT} {_literal(marker)} {_ANY_TEXT})" for marker in markers)])
