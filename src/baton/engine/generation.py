"""One request's progress: which draws it needs, and what their outcomes mean. All of it follows from the ids."""

import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from baton.backends.step import Draw, Outcome, Span
from baton.engine.drafter import Drafter, Lookup
from baton.engine.jobs import Job
from baton.engine.sequence import Draft
from baton.engine.variants import Variant
from baton.guides import Matcher
from baton.request.errors import BatonError
from baton.request.events import Finish, Logprob, Started, Tokens
from baton.request.generation import Request
from baton.wire import Peer

MAX_JUMP = 64  # forced tokens between two steps. Each costs a mask, so a long constant would hold up other streams
_OPENING_OF_REPLY = 8  # tokens at the end of a prompt, which a template may spell otherwise in the next turn


def call_of(request_id: str) -> str:
    """A front end names the choices of one client request NAME-0, NAME-1 and so on."""
    return request_id.rpartition("-")[0] or request_id


class GenerateJob(Job):
    """The logits at position p choose token p + 1, or score it if it is known (a prompt's, or a forced one).

    So the tokens up to position `first_output` are settled and can be reported.
    """

    def __init__(self, peer: Peer, request: Request, variant: Variant, eos_ids: Sequence[int]) -> None:
        tokens, call_id = request.prompt + request.output, (peer, call_of(request.id))
        super().__init__(
            peer, request.id, tokens, variant, request.cache_salt, call_id, request.client, request.priority
        )
        self.error: BatonError | None = None
        self.request = request
        self.started = False  # whether `Started` was sent for the present weights
        self._arrived = time.monotonic()
        self._queued_seconds: float | None = None
        self._output = list(request.output)
        self._reported = len(self.tokens)
        self._finish: Finish | None = None
        self._guide: Matcher | None = None
        self._logprobs: list[Logprob] = []  # of settled tokens that are not yet reported
        self._prompt_logprobs: list[Logprob] = []
        self._vector: bytes | None = None
        self._drafter: Drafter | None = None
        self._masks: list[NDArray[np.int32]] = []  # before each token of the draft, and after its last
        self._eos_ids = eos_ids
        # A guide that is complete allows nothing but the end, so `ignore_eos` cannot hold against it.
        self._stop_ids = {*request.stop_token_ids, *(eos_ids if request.guide or not request.ignore_eos else ())}
        self.first_output = 0 if request.prompt_logprobs else len(self.tokens) - 1
        self.final_target = len(request.prompt) + request.max_tokens - 1
        last = request.output[-1] if request.output else None
        if last in self._stop_ids or self.target > self.final_target:
            self._end(last)

    @property
    def finished(self) -> bool:
        """Whether its last token is known."""
        return self._finish is not None

    def follow(self, guide: Matcher) -> None:
        """`guide` has seen the request's output."""
        self._guide = guide
        self._jump_ahead(guide)

    def landmarks(self) -> list[int]:
        """The end of the first message, which is often a system prompt, and the end of the prompt."""
        prompt = self.request.prompt
        ends = [prompt.index(token) for token in self._eos_ids if token in prompt]
        return [min(ends, default=0), len(prompt) - _OPENING_OF_REPLY]

    def ready(self) -> bool:
        """A guide's next mask may have been put off, because masks have had their share of the step."""
        try:
            return self._guide is None or self.finished or self._guide.ready()
        except BatonError as error:
            self.error = error
            return False

    def guess(self) -> float:
        if self.finished or self.first_output < len(self.tokens) - 1:
            return 0.0
        self._drafter = self._drafter or Lookup()
        return self._drafter.guess(self.tokens)

    def draft(self, length: int) -> Draft:
        """It ends before any token that would end the reply, or that the guide forbids."""
        assert self._drafter
        draft = self._drafter.draft(min(length, self.request.max_tokens - len(self._output) - 1))
        draft = list(takewhile(lambda token: token not in self._stop_ids, draft))
        if guide := self._guide:
            self._masks, position = [guide.mask()], guide.position
            with suppress(BatonError):  # at a position that the reply may never reach
                for token in takewhile(guide.allows, draft):
                    guide.advance(token)
                    if not guide.ready():
                        break
                    self._masks.append(guide.mask())
            guide.rollback(guide.position - position)
            del draft[len(self._masks) - 1 :]
        return tuple(draft)

    def set_wants(self, span: Span, draft: Draft) -> None:
        request, end = self.request, span.start + len(span.tokens)
        if request.pooled:
            span.outputs, span.second_text = int(end == self.target), request.second_text
        elif end == self.first_output + 1:  # nearly always
            span.outputs, span.draws = 1, (self._draw(end, draft),)
        elif end > self.first_output:
            span.draws = [self._draw(at, draft) for at in range(max(span.start, self.first_output) + 1, end + 1)]
            span.outputs = len(span.draws)

    def absorb(self, outcome: Outcome, draft: Draft) -> None:
        """The draws after a wrong token of the draft followed another text, and are dropped."""
        try:
            if not isinstance(outcome, list):
                if not np.isfinite(outcome).all():
                    raise BatonError("the model gave a vector that is not finite")
                self._vector = outcome.astype("<f4").tobytes()
                return
            known = len(tokens := self.tokens)
            for token, logprob in outcome:
                self.first_output = position = self.first_output + 1
                if token < 0:
                    raise BatonError(f"no token can follow position {position - 1}: none is allowed, or a logit is NaN")
                if logprob is not None:
                    self._keep(logprob, position)
                if position == len(tokens):
                    self._append(token)
                if draft and position - known < len(draft) and token != draft[position - known]:
                    break
            if self._guide and len(tokens) > known:
                self._jump_ahead(self._guide)
        except BatonError as error:
            self.error = error

    def start(self, engine: str, step_began: float) -> Started | None:
        """The first event, once the prompt is computed. Call it after each of the steps until then."""
        if self._queued_seconds is None:
            self._queued_seconds = step_began - self._arrived
        prompt = len(self.request.prompt)
        if self.computed < min(prompt, self.target):
            return None
        self.started = True
        scores = self._prompt_logprobs if self.request.prompt_logprobs else None
        cached = min(self.cached or 0, prompt)
        _, fingerprint, version = self.variant
        return Started(self.id, engine, fingerprint, version, cached, scores, self._queued_seconds, self._vector)

    def start_over(self, variant: Variant) -> None:
        """The weights changed."""
        self.use(variant)
        if not self.started and self.request.prompt_logprobs:
            self.first_output, self._prompt_logprobs = 0, []
        self.started = False

    def report(self) -> Tokens | None:
        """The tokens settled since the last call."""
        settled = self.first_output + 1
        finish = self._finish if settled == len(self.tokens) else None
        if settled <= self._reported and finish is None:
            return None
        token_ids, self._reported = self.tokens[self._reported : settled], settled
        if self.request.logprobs is None:
            return Tokens(self.id, token_ids, None, finish)
        logprobs, self._logprobs = self._logprobs, []
        return Tokens(self.id, token_ids, logprobs, finish)

    def _draw(self, position: int, draft: Draft) -> Draw:
        request, ahead = self.request, position - len(self.tokens)
        processed = request.processed_logprobs and position >= len(request.prompt)
        given, logprobs, mask = None, request.logprobs, None
        if ahead < 0:
            given, logprobs = self.tokens[position], logprobs or 0
        elif self._guide:
            mask = self._masks[ahead] if draft else self._guide.mask()
        prompt, output = request.prompt, [*self._output, *draft[:ahead]] if ahead > 0 else self._output
        return Draw(request.sampling, request.choice, position, prompt, output, mask, given, logprobs, processed)

    def _keep(self, logprob: Logprob, position: int) -> None:
        if position < len(self.request.prompt):
            self._prompt_logprobs.append(logprob)
        elif position >= self._reported:
            self._logprobs.append(logprob)

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        self._output.append(token)
        self.target = len(self.tokens)
        if token in self._stop_ids or self.target > self.final_target:
            self._end(token)
        elif self._guide:
            self._guide.advance(token)

    def _end(self, last: int | None) -> None:
        """The last token is not computed."""
        self._finish = "stop" if last in self._stop_ids else "length"
        self.target = self.final_target = len(self.tokens) - (not self.request.pooled)

    def _jump_ahead(self, guide: Matcher) -> None:
        """Append what the guide forces. A forced token that is left is drawn instead, with the same result."""
        limit = len(self.tokens) + MAX_JUMP
        while self._finish is None and guide.ready():
            if (token := guide.forced()) is None or len(self.tokens) == limit:
                break
            self._append(token)
        if self.request.logprobs is None and self.first_output >= len(self.request.prompt) - 1:
            self.first_output = len(self.tokens) - 1
