"""A client request's choices, each carried through as many attempts as it takes."""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from baton.request.errors import BatonError, Draining, EngineLost, Overloaded, Unavailable
from baton.request.events import Event, Started, Tokens
from baton.request.generation import Request
from baton.router.dispatch.permits import Ticket
from baton.router.dispatch.pool import Pool
from baton.router.members.engine import Attempt, Engine
from baton.router.members.fleet import Fleet
from baton.router.members.member import log
from baton.router.members.prefixes import block_hashes
from baton.router.members.tripwire import Tripwire
from baton.router.metrics import FAILOVERS, MIGRATIONS, QUEUE_WAIT
from baton.router.strategies import Events, Strategy
from baton.wire.calls import Inbox

# A request may itself be what kills engines, so its attempts are capped twice.
MAX_ATTEMPTS = 12
MAX_FRUITLESS_LOSSES = 3  # engines lost with no new token in between
FULL_ENGINE_PAUSE = 0.25  # seconds before a request under way tries a full engine again
WIND_DOWN_SECONDS = 5.0
# Choices start a few at a time, about 10 ms of work in each turn of the event loop, so that other streams flow on.
TOKENS_A_TURN = 32_000
TOKENS_A_CHOICE = 500  # what a choice costs besides its prompt


class Generation:
    """Yields lists of the events that are ready, until every choice has finished. Raises `BatonError`."""

    def __init__(self, requests: Sequence[Request], strategy: Strategy, fleet: Fleet, patient: bool) -> None:
        self.engines: list[str] = []  # names of those that have worked on it, in order
        self._outbox: Inbox[Event | None] = Inbox()  # None only wakes the reader
        self._error: BatonError | None = None
        self._delivered = False
        self._hashes: dict[int, list[int]] = {}  # by a prompt's identity, which its choices share
        client, priority = (requests[0].client, requests[0].priority) if requests else ("", 0)
        self._strategy, self._fleet, self._ticket = strategy, fleet, Ticket(client, priority, patient)
        gates = _gates(requests)
        self._last_gate = gates[-1] if gates else None
        self._tasks = {r.id: fleet.spawn(self._run(r, gate)) for r, gate in zip(requests, gates, strict=True)}
        self._live = len(self._tasks)
        self._nudged = False
        self._finished: set[str] = set()
        self._cancelled: set[str] = set()
        for task in self._tasks.values():
            task.add_done_callback(self._on_end)

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> list[Event]:
        if self._last_gate:
            await self._last_gate.wait()
        while self._outbox.items or (self._live and not self._error):
            events = [item for item in await self._outbox.take() if item is not None]
            if self._cancelled:
                events = [event for event in events if event.id not in self._cancelled]
            # Choices are admitted together: while nothing has gone out, one's refusal comes before another's events.
            if (events or self._nudged) and (self._delivered or not self._error):
                self._delivered, self._nudged = True, False
                return events
        if self._error:
            raise self._error
        raise StopAsyncIteration

    def cancel(self, request_id: str) -> None:
        """Stop one choice. No more of its events come."""
        self._cancelled.add(request_id)
        task = self._tasks[request_id]
        if task.done() or task.cancelling():
            return
        if request_id in self._finished:  # it is only reading its stream's end, which keeps the connection usable
            asyncio.get_running_loop().call_later(WIND_DOWN_SECONDS, task.cancel)
        else:
            task.cancel()

    def close(self) -> None:
        for request_id in self._tasks:
            self.cancel(request_id)

    def nudge(self) -> None:
        """Wake the reader, with an empty list if no event is ready."""
        self._nudged = True
        self._outbox.put(None)

    def _prompt_hashes(self, request: Request) -> list[int]:
        if id(request.prompt) not in self._hashes:
            self._hashes[id(request.prompt)] = block_hashes(request.prompt, request.adapter, request.cache_salt)
        return self._hashes[id(request.prompt)]

    async def _run(self, request: Request, gate: asyncio.Event | None) -> None:
        try:
            if gate:
                await gate.wait()
            await _Journey(request, self).run()
        except BatonError as error:
            self._fail(error)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if self._tasks[request.id].cancelling():
                raise
            log.exception("the strategy failed")
            self._fail(BatonError(f"the strategy failed: {type(error).__name__}: {error}"))

    def _on_end(self, task: asyncio.Task[None]) -> None:
        self._live -= 1
        self._outbox.put(None)

    def _fail(self, error: BatonError) -> None:
        self._error = self._error or error
        for task in self._tasks.values():
            if task is not asyncio.current_task() and not task.cancelling():
                task.cancel()


def _gates(requests: Sequence[Request]) -> list[asyncio.Event | None]:
    """What each must wait for, if anything. One event is set in each turn of the loop."""

    def open_next() -> None:
        if closed:
            closed.popleft().set()
            asyncio.get_running_loop().call_soon(open_next)

    gates: list[asyncio.Event | None] = []
    closed, work, prompt = deque[asyncio.Event](), 0, None
    for request in requests:
        if work >= TOKENS_A_TURN:
            closed.append(asyncio.Event())
            work = 0
        gates.append(closed[-1] if closed else None)
        work, prompt = work + TOKENS_A_CHOICE + (0 if request.prompt is prompt else len(request.prompt)), request.prompt
    if closed:
        asyncio.get_running_loop().call_soon(asyncio.get_running_loop().call_soon, open_next)
    return gates


class _Journey:
    """One request and the ids that it has so far, which is all that another engine needs to go on."""

    def __init__(self, request: Request, generation: Generation) -> None:
        self._request, self._generation, self._fleet = request, generation, generation._fleet
        self._output = list(request.output)
        self._fingerprint: str | None = None  # of the engine that started it last
        self._finished = False
        self._failed_on: set[str] = set()
        self._drained: tuple[Engine, str] | None = None  # who still has its KV, and under which id

    async def run(self) -> None:
        fruitless = 0
        try:
            for number in range(1, MAX_ATTEMPTS + 1):
                before = len(self._output)
                try:
                    return await self._attempt()
                except (EngineLost, Draining, Overloaded) as error:
                    if self._finished:
                        return None
                    if isinstance(error, Overloaded) and not self._generation._delivered:
                        raise
                    fruitless = (fruitless if len(self._output) == before else 0) + isinstance(error, EngineLost)
                    if fruitless == MAX_FRUITLESS_LOSSES or number == MAX_ATTEMPTS:
                        raise Unavailable(f"gave up after {number} attempts; the last: {error.message}") from None
                    await self._before_retry(error)
        finally:
            self._let_go()
        return None

    async def _before_retry(self, error: BatonError) -> None:
        if isinstance(error, Overloaded):
            await asyncio.sleep(FULL_ENGINE_PAUSE)
        elif not (self._generation._ticket.patient or any(e.worth_waiting_for(False) for e in self._engines())):
            raise error
        else:
            (MIGRATIONS if isinstance(error, Draining) else FAILOVERS).inc()

    async def _attempt(self) -> None:
        # Under a fresh id, an engine that comes back to life cannot add the tokens of an earlier attempt.
        request = replace(
            self._request,
            id=f"{self._request.id}~{secrets.token_hex(4)}",
            output=list(self._output),
            prompt_logprobs=self._request.prompt_logprobs and self._fingerprint is None,
        )
        attempt = Attempt(Tripwire(), self._generation.engines, partial(self._generation._prompt_hashes, self._request))
        self._fleet.wake(request.model)
        pool = Pool(request, attempt, self._engines, self._fleet.queue, self._generation._ticket, self._unsuitability)
        strategy = partial(self._migrate, attempt=attempt) if self._drained else self._generation._strategy
        try:
            async with attempt.tripwire, contextlib.aclosing(strategy(request, pool)) as events:
                await self._relay(events, pool, attempt)
        except EngineLost:
            self._failed_on.update(engine.name for engine in self._fleet.serving(request.model) if engine.state != "up")
            raise
        finally:
            pool.release_all()
            for engine, name in attempt.leases.items():
                self._fleet.spawn(engine.end_lease(name))
            if attempt.drained_from:
                self._drained = attempt.drained_from, request.id
                if self._fingerprint is None:  # it had not started, so there is nothing to fetch
                    self._let_go()

    async def _relay(self, events: Events, pool: Pool, attempt: Attempt) -> None:
        request_id, output, put = self._request.id, self._output, self._generation._outbox.put
        async for event in events:
            if self._finished:
                raise BatonError("the strategy yielded an event after the request had finished")
            if type(event) is Tokens:
                output += event.token_ids
                if event.finish is not None:  # permits are free before the client can send its next request
                    self._finished = True
                    self._generation._finished.add(request_id)
                    pool.release_all()
                put(Tokens(request_id, event.token_ids, event.logprobs, event.finish))
            elif type(event) is Started:
                queued = attempt.queued_seconds + event.queued_seconds
                if self._fingerprint is None:
                    QUEUE_WAIT.labels(self._request.model).observe(queued)
                self._fingerprint = event.fingerprint
                put(replace(event, id=request_id, queued_seconds=queued))
            else:
                raise BatonError(f"the strategy yielded a {type(event).__name__}, which is not an engine's event")
        if not self._finished:
            raise BatonError("the strategy ended before the request had finished")

    async def _migrate(self, request: Request, pool: Pool, attempt: Attempt) -> Events:
        """The strategy after a drain: any other engine takes the request, and its KV."""
        assert self._drained
        source, target = self._drained[0], await pool.pick()
        if source is not target:
            await source.send_kv(request, await target.prep_recv(request), attempt)
        self._let_go()
        async for event in target.start_generate(request):
            yield event

    def _let_go(self) -> None:
        if self._drained:
            (source, request_id), self._drained = self._drained, None
            source.let_go(request_id)

    def _engines(self) -> list[Engine]:
        return self._fleet.able(self._request.model, self._request.adapter)

    def _unsuitability(self, engine: Engine) -> tuple[bool, bool, bool]:
        """Only the same fingerprint promises the same answer."""
        foreign = engine.info is not None and self._fingerprint not in (None, engine.info.fingerprint)
        paused = engine.status is not None and engine.status.state == "paused"
        return foreign, paused, engine.name in self._failed_on
