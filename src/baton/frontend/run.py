"""The choices of one call, while they are generated."""

import time
from collections.abc import Callable, Mapping

from prometheus_client import Counter, Histogram

from baton.frontend.choice import Choice, Update
from baton.request.errors import Unavailable
from baton.request.events import Event, Tokens
from baton.router import Generation

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 120)
FIRST_TOKEN = Histogram("baton_first_token_seconds", "From a choice's submission to its first token", buckets=_SECONDS)
TOKEN_GAP = Histogram("baton_token_gap_seconds", "Between two arrivals of a choice's tokens", buckets=_SECONDS)
FINISHED = Counter("baton_choices_finished", "Choices that came to their end", ["reason"])
_GAPS_AT_ONCE = 64  # after a model step has emptied the CPU's caches, the first `observe` costs ten times the next


class Run:
    """Iterate over it for lists of the updates that are ready, or `collect` it. Either raises `BatonError`.

    Nothing is sent before the first of those. Whoever iterates must `close` it, which cancels what is unfinished.
    """

    def __init__(self, choices: Mapping[str, Choice], submit: Callable[[], Generation]) -> None:
        self.choices = list(choices.values())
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
            self._generation = self._submit()
        while self._unfinished:
            if updates := self._apply(await anext(self._generation), self._generation):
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
                if update := choice.start(event):
                    updates.append(update)
                continue
            if event.finish == "cancelled":
                raise Unavailable("The engine cancelled the request.")
            if choice.token_ids:
                self._gaps.append(now - self._last_arrival[choice.index])
            else:
                FIRST_TOKEN.observe(now - self._last_arrival[choice.index])
            self._last_arrival[choice.index] = now
            updates.append(choice.advance(event))
            if choice.finish_reason is not None:
                self._unfinished -= 1
                FINISHED.labels(choice.finish_reason).inc()
                if event.finish is None:
                    generation.cancel(event.id)
        if len(self._gaps) >= _GAPS_AT_ONCE:
            self._report_gaps()
        return updates

    def _report_gaps(self) -> None:
        while self._gaps:
            TOKEN_GAP.observe(self._gaps.pop())
