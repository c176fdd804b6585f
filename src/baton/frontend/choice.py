"""One reply, built from an engine's events. No I/O: the result depends on the ids alone, not on how they arrive."""

import secrets
from collections.abc import Container
from dataclasses import dataclass

from msgspec import Struct

from baton.frontend.options import Options
from baton.frontend.prompts import Prompt
from baton.request.events import Logprob, Started, Tokens
from baton.text.detokenizer import Detokenizer
from baton.text.stops import StopStrings
from baton.text.tokenizer import Tokenizer
from baton.text.tools import CallArguments, CallStarted, Content, Delta, Reasoning


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str = ""  # JSON, unless the reply was cut
    custom: bool = False  # `arguments` is a custom tool's raw input


class Choice:
    """`token_ids` and `logprobs` end with the stop token, or with the token that completed a stop string."""

    def __init__(
        self, index: int, prompt: Prompt, options: Options, tokenizer: Tokenizer, stop_ids: Container[int]
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.token_ids: list[int] = []
        self.logprobs: list[Logprob] = []
        self.tool_calls: list[ToolCall] = []
        self.finish_reason: str | None = None  # "stop", "length" or "tool_calls"
        self.reasoning_tokens = 0
        self.started = False
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprob] = []  # of prompt[1:]
        self.fingerprint = ""  # this and the next are the latest engine's
        self.weight_version = 0

        plan = prompt.plan
        hidden = tokenizer.special_ids if options.skip_special_tokens else frozenset()
        if plan and plan.visible_ids:
            hidden -= plan.visible_ids
        # A completion goes on from its prompt, and a guide's match is exact: only a free reply loses its first space.
        strip = bool(plan and plan.shape.free_text and not plan.shape.written and tokenizer.strips_leading_space)
        self._detokenizer = Detokenizer(tokenizer, hidden, strip_first_space=strip)
        self._stop_ids = () if options.include_stop_str_in_output else stop_ids
        self._stops = StopStrings(options.stops, options.include_stop_str_in_output)
        self._parser = plan.parser() if plan else None
        self._content: list[str] = []
        self._reasoning: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._content)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def stop_string(self) -> str | None:
        return self._stops.match

    def start(self, event: Started) -> "Update | None":
        """Only the first engine's start is news."""
        self.fingerprint, self.weight_version = event.fingerprint, event.weight_version
        if self.started:
            return None
        self.started, self.cached_tokens, self.prompt_logprobs = True, event.cached_tokens, event.prompt_logprobs or []
        return Update(self, [], [], [], is_first=True)

    def advance(self, event: Tokens) -> "Update":
        token_ids, finish, stops = event.token_ids, event.finish, self._stops
        ends_with_stop_id = finish == "stop" and bool(token_ids) and token_ids[-1] in self._stop_ids
        text, deltas, parser = "", list[Delta](), self._parser
        for position, token_id in enumerate(token_ids[:-1] if ends_with_stop_id else token_ids):
            text += stops.feed(self._detokenizer.feed(token_id))
            if parser and not parser.past_thoughts:  # token by token, to count those up to the end of the reasoning
                thoughts = parser.thoughts
                deltas, text = deltas + self._keep(parser.feed(text)), ""
                if parser.in_thought or parser.thoughts > thoughts:
                    self.reasoning_tokens = len(self.token_ids) + position + 1
            if stops.match is not None:
                token_ids, finish = token_ids[: position + 1], "stop"
                break
        logprobs = event.logprobs[: len(token_ids)] if event.logprobs else []
        self.token_ids += token_ids
        self.logprobs += logprobs
        if finish is None:
            return Update(self, deltas + self._read(text), token_ids, logprobs)

        deltas += self._read(text + stops.finish())
        self.finish_reason = finish
        if self._parser is not None:
            deltas += self._keep(self._parser.finish())
            self.finish_reason = self._parser.finish_reason(finish)
        return Update(self, deltas, token_ids, logprobs, self.finish_reason)

    def _read(self, text: str) -> list[Delta]:
        if not text:
            return []
        return self._keep(self._parser.feed(text) if self._parser else [Content(text)])

    def _keep(self, deltas: list[Delta]) -> list[Delta]:
        for delta in deltas:
            if type(delta) is Content:
                self._content.append(delta.text)
            elif type(delta) is Reasoning:
                self._reasoning.append(delta.text)
            elif type(delta) is CallStarted:
                self.tool_calls.append(ToolCall(f"call_{secrets.token_hex(12)}", delta.name, custom=delta.custom))
            elif type(delta) is CallArguments:
                self.tool_calls[delta.index].arguments += delta.text
        return deltas


class Update(Struct):
    """What one event added to a choice. Text can lag behind ids, while it may yet be a stop string or a marker."""

    choice: Choice
    deltas: list[Delta]
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: str | None = None
    is_first: bool = False  # the prompt is computed; such an update holds nothing else
