"""The fleet as one request's strategy sees it."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, cast, overload

from baton.request.errors import BatonError
from baton.request.generation import Request
from baton.router.dispatch.permits import Claim, Cost, PermitQueue, Ticket
from baton.router.members.engine import Attempt, Engine
from baton.router.members.member import Member

Work = Literal["any", "prefill", "decode"]
Want = Work | Engine


def suited_for(role: Work, engines: list[Engine]) -> list[Engine]:
    """Of one model's engines in service. If none has a role of its own, the first half prefills."""
    flexible = [engine for engine in engines if engine.role == "both"]
    if role == "any":
        suited = [engine for engine in engines if engine.role != "prefill"]
    elif len(flexible) == len(engines):
        suited = engines[: len(engines) // 2] if role == "prefill" else engines[len(engines) // 2 :]
    else:
        suited = [engine for engine in engines if engine.role == role] or flexible
    return suited or engines


class Pool:
    """The engines that serve the request's model and adapter. A strategy's permits go back when it ends."""

    def __init__(
        self,
        request: Request,
        attempt: Attempt,
        fleet: Callable[[], list[Engine]],
        queue: PermitQueue,
        ticket: Ticket,
        unsuitability: Cost,
    ) -> None:
        self._request = request
        self._attempt = attempt
        self._fleet = fleet
        self._queue = queue
        self._ticket = ticket
        self._unsuitability = unsuitability  # outranks the strategy's cost
        self._picks: Counter[Engine] = Counter()

    @property
    def engines(self) -> list[Engine]:
        """Those in service now."""
        return [engine for engine in self._fleet() if engine.state == "up"]

    def engines_for(self, role: Work) -> list[Engine]:
        """Those that `pick(role)` chooses from."""
        return suited_for(role, self.engines)

    def cached(self, engine: Engine) -> int:
        """How many of the prompt's leading tokens the engine probably has cached."""
        return engine.prefixes.match(self._attempt.prompt_hashes())

    @overload
    async def pick(self, want: Want = "any", /, *, cost: Callable[[Engine], Any] | None = None) -> Engine: ...
    @overload
    async def pick(
        self, first: Want, second: Want, /, *more: Want, cost: Callable[[Engine], Any] | None = None
    ) -> tuple[Engine, ...]: ...
    async def pick(self, *wants: Want, cost: Callable[[Engine], Any] | None = None) -> Engine | tuple[Engine, ...]:
        """Wait in the queue for one engine for each of `wants`, and take them all at once.

        Among those with room the lowest `cost` wins, then the lowest load, then the one picked longest ago.
        A role that no engine in service has is played by the others, so two picks may give the same engine.
        """
        wants = wants or ("any",)
        for want in wants:
            if not isinstance(want, Engine) and want not in ("any", "prefill", "decode"):
                raise BatonError(f"the strategy asked for {want!r}: pick 'any', 'prefill', 'decode' or an engine")
        chosen: list[Engine] = []

        def rank(engine: Engine) -> Any:
            return self._unsuitability(engine), cost(engine) if cost else 0, engine.load, engine.last_picked

        def take(members: Sequence[Member]) -> None:
            chosen.extend(cast(Sequence[Engine], members))
            for engine in chosen:
                if engine not in self._picks:
                    engine.admit(self._request.id, self._attempt)
                self._picks[engine] += 1

        candidates = [partial(self._candidates, want) for want in wants]
        claim = Claim(self._ticket, candidates, rank, take, list(self._picks))
        self._attempt.queued_seconds += await self._queue.wait(claim)
        return chosen[0] if len(wants) == 1 else tuple(chosen)

    def release(self, engine: Engine) -> None:
        """Undo one pick. An engine that was picked twice keeps its permit until both are undone."""
        if self._picks[engine] > 1:
            self._picks[engine] -= 1
        elif self._picks.pop(engine, 0):
            engine.dismiss(self._request.id)
            self._queue.wake()

    def release_all(self) -> None:
        for engine in list(self._picks.elements()):
            self.release(engine)

    def _candidates(self, want: Want) -> list[Engine]:
        return [want] if isinstance(want, Engine) else self.engines_for(want) or self._fleet()
