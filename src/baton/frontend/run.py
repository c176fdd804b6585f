"""The choices of one call, while they are generated."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from msgspec.structs import replace
from prometheus_client import Counter, Histogram

from baton.frontend.choice import Choice, Update
from baton.request.errors import Unavailable
from baton.request.events import Event, Started, Tokens
from baton.request.generation import Request
from baton.router import Generation

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 120)
FIRST_TOKEN = Histogram(
    "baton_first_token_seconds", "From a choice's submission to its first token", ["model"], buckets=_SECONDS
)
TOKEN_GAP = Histogram(
    "baton_token_gap_seconds", "Between two arrivals of a choice's tokens", ["model"], buckets=_SECONDS
)
FINISHED = Counter("baton_choices_finished", "Choices that came to their end", ["model", "reason"])
_GAPS_AT_ONCE = 64  # after a model step has emptied the CPU's caches, the first `observe` costs ten times the next


async def all_or_none(work: Sequence[Coroutine[Any, Any, None]]) -> None:
    """Runs them together. The first error ends the rest, and is raised as it is, in no group."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for each in work:
                tasks.create_task(each)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class Times:
    """Where a call's time went, by its first start and its last event."""

    def __init__(self) -> None:
        self.queue_seconds = self.prompt_seconds = self.reply_seconds = 0.0
        self._submitted = time.perf_counter()
        self._started: float | None = None

    def start(self, event: Started, now: float) -> None:
        if self._started is None:
            self._started, self.queue_seconds = now, event.queued_seconds
            self.prompt_seconds = max(now - self._submitted - event.queued_seconds, 0.0)

    def advance(self, now: float) -> None:
        self.reply_seconds = now - (self._started or now)

    def all_was_prompt(self, now: float) -> None:
        self.prompt_seconds = max(now - self._submitted - self.queue_seconds, 0.0)


class Run:
    """Iterate over it for lists of the updates that are ready, or `collect` it. Either raises `BatonError`.

    Nothing is sent before the first of those. Whoever iterates must `close` it, which cancels what is unfinished.
    """

    def __init__(
        self, model: str, requests: Sequence[Request], choices: Mapping[str, Choice], submit: Callable[[], Generation]
    ) -> None:
        self.model, self.requests = model, requests
        self.choices = list(choices.values())
        self.times = Times()
        self.weight_versions: set[int] = set()  # of all the engines that have worked on it so far
        self._scores = _SharedScores(requests) if len(requests) > 1 and requests[0].prompt_logprobs else None
        self._by_id = choices
        self._submit = submit
        self._generation: Generation | None = None
        self._unfinished = len(choices)
        self._last_arrival = [0.0] * len(choices)
        self._gaps: list[float] = []

    @property
    def engines(self) -> list[str]:
        """The names of those that have worked on it so far."""
        return list(self._generation.engines) if self._generation else []

    @property
    def prompt_tokens(self) -> int:
        """A prompt counts once, whatever `n` is."""
        return sum({id(choice.prompt): len(choice.prompt.token_ids) for choice in self.choices}.values())

    @property
    def cached_tokens(self) -> int:
        """What a prompt's choices take from each other does not count."""
        cached: dict[int, list[int]] = {}
        for choice in self.choices:
            cached.setdefault(id(choice.prompt), []).append(choice.cached_tokens)
        return sum(map(min, cached.values()))

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.token_ids) for choice in self.choices)

    def __aiter__(self) -> "Run":
        return self

    async def __anext__(self) -> list[Update]:
        if self._generation is None:
            self._last_arrival = [time.perf_counter()] * len(self.choices)
            self.times, self._generation = Times(), self._submit()
        while self._unfinished:
            events = await anext(self._generation)
            if updates := self._apply(self._scores.share(events) if self._scores else events, self._generation):
                return updates
        raise StopAsyncIteration

    async def collect(self) -> list[Choice]:
        try:
            async for _ in self:
                pass
        finally:
            self.close()
        return self.choices

    def close(self) -> None:
        self._report_gaps()
        if self._generation is not None:
            self._generation.close()

    def _apply(self, events: list[Event], generation: Generation) -> list[Update]:
        updates = []
        now = time.perf_counter()
        for event in events:
            choice = self._by_id[event.id]
            if choice.finish_reason is not None:  # at a stop string, which the engine ran past
                continue
            if not isinstance(event, Tokens):
                self.times.start(event, now)
                self.weight_versions.add(event.weight_version)
                if update := choice.start(event):
                    updates.append(update)
                continue
            if event.finish == "cancelled":
                raise Unavailable("The engine cancelled the request.")
            if choice.token_ids:
                self._gaps.append(now - self._last_arrival[choice.index])
            else:
                FIRST_TOKEN.labels(self.model).observe(now - self._last_arrival[choice.index])
            self._last_arrival[choice.index] = now
            updates.append(choice.advance(event))
            if choice.finish_reason is not None:
                self._unfinished -= 1
                FINISHED.labels(self.model, choice.finish_reason).inc()
                if event.finish is None:
                    generation.cancel(event.id)
        self.times.advance(now)
        if len(self._gaps) >= _GAPS_AT_ONCE:
            self._report_gaps()
        return updates

    def _report_gaps(self) -> None:
        histogram = TOKEN_GAP.labels(self.model)
        while self._gaps:
            histogram.observe(self._gaps.pop())


class _SharedScores:
    """Only choice 0 scores its prompt. The events of the others wait until it has, and then start with its scores."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._scorers = {request.id: requests[index - request.choice].id for index, request in enumerate(requests)}
        self._starts: dict[str, Started] = {}  # this and the next by the scorer's id
        self._held: dict[str, list[Event]] = {}

    def share(self, events: list[Event]) -> list[Event]:
        ready = []
        for event in events:
            scorer = self._scorers[event.id]
            self._held.setdefault(scorer, []).append(event)
            if event.id == scorer and isinstance(event, Started):
                self._starts.setdefault(scorer, event)
            if start := self._starts.get(scorer):
                for held in self._held.pop(scorer):
                    is_start = isinstance(held, Started)
                    ready.append(replace(held, prompt_logprobs=start.prompt_logprobs) if is_start else held)
        return ready
