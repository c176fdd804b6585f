"""What chat and text completions share: sending a run whole or as server-sent events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from typing import Any, ClassVar

from baton.api.endpoint import Call
from baton.api.openai.bodies import GenerationBody
from baton.api.openai.logprobs import TokenNames
from baton.api.openai.replies import PromptDetails, Reply, Usage
from baton.api.responses import Stream, one_line_json, server_sent_event
from baton.frontend import Choice, Content, Frontend, Run, Update
from baton.frontend.frontend import in_thread_if_long
from baton.frontend.options import MAX_TOKENS, check_range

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
        self._frames: dict[tuple[int, str], list[bytes]] = {}
        self._call = call
        self._body = body
        self._id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self._model = call.log["model"] = frontend.info.model

    @abstractmethod
    def whole(self) -> Reply: ...

    @abstractmethod
    def chunks(self, update: Update) -> Iterable[Reply]: ...

    def envelope(self, kind: Any, about: Choice, choices: list[Any]) -> Any:
        fingerprint = about.fingerprint
        return kind(
            id=self._id, created=self._created, model=self._model, system_fingerprint=fingerprint, choices=choices
        )

    async def respond(self) -> Reply | Stream:
        if self._body.stream:
            return Stream(self._events())
        try:
            choices = await self.run.collect()
        finally:
            self._record()
        scores = sum(len(choice.logprobs) + len(choice.prompt_logprobs) for choice in choices)
        reply = await in_thread_if_long(20 * scores, self.whole)
        reply.usage = self._usage()
        return reply

    async def _events(self) -> AsyncGenerator[bytes, None]:
        """All that is ready goes out as one write."""
        run = self.run
        try:
            updates: list[Update] | None = await anext(run)
            self._record()
            while updates:
                data = b""
                for update in updates:
                    data += self._usual_event(update) or self._events_of(update)
                if data:
                    yield data
                updates = await anext(run, None)
        finally:
            run.close()
            self._record()
        last = self.envelope(self.chunk_type, run.choices[0], [])
        last.usage = self._usage()
        yield (server_sent_event(last) if self._body.stream_options.include_usage else b"") + b"data: [DONE]\n\n"

    def _events_of(self, update: Update) -> bytes:
        options, data = self._body.stream_options, b""
        for chunk in self.chunks(update):
            if options.include_usage:
                chunk.usage = self._usage() if options.continuous_usage_stats else None
            data += server_sent_event(chunk)
        return data

    def _usual_event(self, update: Update) -> bytes | None:
        """Most events differ from the one before in their text alone, so the bytes around it are kept.

        A model step empties the CPU's caches, after which each line of Python costs ten times its usual time.
        """
        choice, deltas = update.choice, update.deltas
        if not (self.text_only and len(deltas) == 1 and type(deltas[0]) is Content) or update.finish_reason:
            return None
        if (frame := self._frames.get((choice.index, choice.fingerprint))) is None:
            sample = self._events_of(Update(choice, [Content(_PLACEHOLDER)], [], []))
            frame = self._frames[choice.index, choice.fingerprint] = sample.split(one_line_json(_PLACEHOLDER))
        return one_line_json(deltas[0].text).join(frame)

    def _usage(self) -> Usage:
        prompt, completion = self.run.prompt_tokens, self.run.completion_tokens
        return Usage(prompt, completion, prompt + completion, PromptDetails(self.run.cached_tokens))

    def _record(self) -> None:
        run, log = self.run, self._call.log
        log.update(prompt_tokens=run.prompt_tokens, cached_tokens=run.cached_tokens, tokens=run.completion_tokens)
        if run.engines:
            self._call.headers["x-baton-engine"] = ", ".join(run.engines)
            log["engine"] = ",".join(run.engines)
        if reasons := {choice.finish_reason for choice in run.choices if choice.finish_reason}:
            log["finish"] = ",".join(sorted(reasons))


def token_limit(body: GenerationBody) -> int | None:
    check_range("max_completion_tokens", body.max_completion_tokens, 0, MAX_TOKENS)
    return body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
