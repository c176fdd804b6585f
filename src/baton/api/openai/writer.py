"""What chat and text completions share: sending a run whole or as server-sent events."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable
from functools import partial
from typing import Any, ClassVar

import msgspec

from baton.api.dialect import record
from baton.api.endpoint import Call
from baton.api.openai.bodies import GenerationBody
from baton.api.openai.logprobs import TokenNames
from baton.api.openai.replies import CompletionDetails, Envelope, PromptDetails, Usage
from baton.api.responses import Stream, one_line_json, server_sent_event
from baton.frontend import Choice, Content, Frontend, Options, Run, Update
from baton.frontend.frontend import in_thread_if_long
from baton.frontend.options import MAX_TOP_LOGPROBS, check_range

_WRITE_BYTES = 1 << 16
_PLACEHOLDER = secrets.token_hex(16)


class Writer(ABC):
    """A subclass gives the shapes: `whole`, `chunks` and `chunk_type`. It clears `text_only` if chunks hold more."""

    id_prefix: ClassVar[str]
    chunk_type: ClassVar[Any]

    def __init__(self, call: Call, frontend: Frontend, run: Run) -> None:
        body: GenerationBody = call.body
        self.run = run
        self.names = TokenNames(frontend, body.return_tokens_as_token_ids)
        self.text_only = not (body.return_token_ids or body.stream_options.continuous_usage_stats)
        self._frames: dict[tuple[int, str, int, int], list[bytes]] = {}
        self.repeats_prompt = body.return_token_ids or body.prompt_logprobs is not None
        self._usage_now: Usage | None = None  # counted once for all the updates that came together
        self._call = call
        self._body = body
        self._id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self._model = frontend.name

    @abstractmethod
    def whole(self) -> Envelope: ...

    @abstractmethod
    def chunks(self, update: Update) -> Iterable[Envelope]: ...

    def parts(self, part_of: Callable[[Choice], Any]) -> list[Any]:
        """Each is encoded by itself, so other threads get their turns, and only one is held as objects at a time."""
        return [msgspec.Raw(msgspec.json.encode(part_of(choice))) for choice in self.run.choices]

    def envelope(self, kind: Any, about: Choice, choices: list[Any]) -> Any:
        reply = kind(
            id=self._id,
            created=self._created,
            model=self._model,
            system_fingerprint=about.fingerprint,
            weight_version=about.weight_version,
            choices=choices,
        )
        if len(self.run.weight_versions) > 1:
            reply.weight_versions = sorted(self.run.weight_versions)
        return reply

    async def respond(self) -> Envelope | Stream:
        if self._body.stream:
            return Stream(self._events())
        try:
            choices = await self.run.collect()
        finally:
            record(self._call, self.run)
        size = sum(20 * len(choice.logprobs) + self._prompt_cost(choice) for choice in choices)
        reply = await in_thread_if_long(size, self.whole)
        reply.usage = self._usage()
        return reply

    async def _events(self) -> AsyncGenerator[bytes, None]:
        """All that is ready goes out as one write, unless it is large."""
        run = self.run
        try:
            updates: list[Update] | None = await anext(run)
            record(self._call, self.run)
            while updates:
                data, self._usage_now = b"", None
                for update in updates:
                    if update.is_first and (size := self._prompt_cost(update.choice)):
                        data += await in_thread_if_long(size, partial(self._events_of, update))
                    else:
                        data += self._usual_event(update) or self._events_of(update)
                    if len(data) > _WRITE_BYTES:
                        yield data
                        data = b""
                        await asyncio.sleep(0)  # other clients' turn
                if data:
                    yield data
                updates = await anext(run, None)
        finally:
            run.close()
            record(self._call, self.run)
        last = self.envelope(self.chunk_type, run.choices[0], [])
        last.usage = self._usage()
        yield (server_sent_event(last) if self._body.stream_options.include_usage else b"") + b"data: [DONE]\n\n"

    def _events_of(self, update: Update) -> bytes:
        options, data = self._body.stream_options, b""
        for chunk in self.chunks(update):
            if options.include_usage and options.continuous_usage_stats:
                chunk.usage = self._usage_now = self._usage_now or self._usage()
            elif options.include_usage:
                chunk.usage = None
            data += server_sent_event(chunk)
        return data

    def _usual_event(self, update: Update) -> bytes | None:
        """Most events differ from the one before in their text alone, so the bytes around it are kept.

        A model step empties the CPU's caches, after which each line of Python costs ten times its usual time.
        """
        choice, deltas = update.choice, update.deltas
        if not (self.text_only and len(deltas) == 1 and type(deltas[0]) is Content) or update.finish_reason:
            return None
        key = choice.index, choice.fingerprint, choice.weight_version, len(self.run.weight_versions)
        if (frame := self._frames.get(key)) is None:
            sample = self._events_of(Update(choice, [Content(_PLACEHOLDER)], [], []))
            frame = self._frames[key] = sample.split(one_line_json(_PLACEHOLDER))
        return one_line_json(deltas[0].text).join(frame)

    def _prompt_cost(self, choice: Choice) -> int:
        """In the units of `in_thread_if_long`."""
        return 20 * len(choice.prompt_logprobs) + len(choice.prompt.token_ids) * self.repeats_prompt

    def _usage(self) -> Usage:
        prompt, completion = self.run.prompt_tokens, self.run.completion_tokens
        reasoning = CompletionDetails(sum(choice.reasoning_tokens for choice in self.run.choices))
        return Usage(prompt, completion, prompt + completion, PromptDetails(self.run.cached_tokens), reasoning)


def options_of(body: GenerationBody, alternatives: int | None, score_prompt: bool = False) -> Options:
    """An engine gives one number of alternatives, so it gets the larger of the reply's and the prompt's."""
    check_range("logprobs", alternatives, 0, MAX_TOP_LOGPROBS)
    check_range("prompt_logprobs", body.prompt_logprobs, 0, MAX_TOP_LOGPROBS)
    logprobs = max((count for count in (alternatives, body.prompt_logprobs) if count is not None), default=None)
    return body.options(logprobs=logprobs, prompt_logprobs=score_prompt or body.prompt_logprobs is not None)
