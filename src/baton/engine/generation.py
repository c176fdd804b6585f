"""One request's progress: which draws it needs, and what their outcomes mean. All of it follows from the ids."""

import time
from collections.abc import Sequence

from baton.backends.base import Draw
from baton.engine.jobs import Job, Outcome
from baton.guides import Matcher
from baton.request.commands import EngineInfo
from baton.request.errors import BatonError
from baton.request.events import Finish, Logprob, Started, Tokens
from baton.request.generation import Request
from baton.wire import Peer

MAX_JUMP = 64  # forced tokens between two steps. Each costs a mask, so a long constant would hold up other streams


class Generation(Job):
    """The logits at position p choose token p + 1, or score it if it is known (a prompt's, or a forced one).

    So the tokens up to position `first_output` are settled and can be reported.
    """

    def __init__(self, peer: Peer, request: Request, eos_ids: Sequence[int]) -> None:
        super().__init__(peer, request.id, request.prompt + request.output)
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
        # A guide that is complete allows nothing but the end, so `ignore_eos` cannot hold against it.
        self._stop_ids = {*request.stop_token_ids, *(eos_ids if request.guide or not request.ignore_eos else ())}
        self.first_output = 0 if request.prompt_logprobs else len(self.tokens) - 1
        self._check_finish()
        self.target = len(self.tokens) - self.finished

    @property
    def finished(self) -> bool:
        """Whether its last token is known."""
        return self._finish is not None

    def follow(self, guide: Matcher) -> None:
        """`guide` has seen the request's output."""
        self._guide = guide
        self._jump_ahead()

    def draws(self, start: int, end: int) -> list[Draw]:
        request, draws = self.request, []
        for position in range(max(start, self.first_output) + 1, end + 1):
            if position < len(self.tokens):
                given, logprobs = self.tokens[position], request.logprobs or 0
                draws.append(Draw(request.sampling, request.choice, position, given=given, logprobs=logprobs))
            else:
                mask = self._guide.mask() if self._guide else None
                history = request.prompt, self._output
                draws.append(Draw(request.sampling, request.choice, position, *history, mask, None, request.logprobs))
        return draws

    def absorb(self, outcomes: Sequence[Outcome]) -> None:
        for token, logprob in outcomes:
            self.first_output += 1
            position = self.first_output
            if token < 0:
                raise BatonError(f"no token can follow position {position - 1}: none is allowed, or a logit is NaN")
            if logprob is not None:
                if position < len(self.request.prompt):
                    self._prompt_logprobs.append(logprob)
                elif position >= self._reported:
                    self._logprobs.append(logprob)
            if position == len(self.tokens):
                self._append(token)
                self._jump_ahead()

    def start(self, info: EngineInfo, step_began: float) -> Started | None:
        """The first event, once the prompt is computed. Call it after each of the steps until then."""
        if self._queued_seconds is None:
            self._queued_seconds = step_began - self._arrived
        prompt = len(self.request.prompt)
        if self.computed < min(prompt, self.target):
            return None
        self.started = True
        scores = self._prompt_logprobs if self.request.prompt_logprobs else None
        cached = min(self.cached or 0, prompt)
        return Started(self.id, info.name, info.fingerprint, info.weight_version, cached, scores, self._queued_seconds)

    def start_over(self) -> None:
        """The weights changed."""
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
        logprobs, self._logprobs = self._logprobs, []
        return Tokens(self.id, token_ids, None if self.request.logprobs is None else logprobs, finish)

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        self._output.append(token)
        self._check_finish()
        if self._guide and self._finish is None:
            self._guide.advance(token)

    def _check_finish(self) -> None:
        if self._output and self._output[-1] in self._stop_ids:
            self._finish = "stop"
        elif len(self._output) >= self.request.max_tokens:
            self._finish = "length"

    def _jump_ahead(self) -> None:
        """Append what the guide forces. This also makes the next mask, so that `draws` cannot fail."""
        limit = len(self.tokens) + MAX_JUMP
        while self._guide and self._finish is None:
            if (token := self._guide.forced()) is None or len(self.tokens) == limit:
                break
            self._append(token)
        self.target = len(self.tokens) - self.finished
        if self.request.logprobs is None and self.first_output >= len(self.request.prompt) - 1:
            self.first_output = len(self.tokens) - 1
