"""The handle on one engine that strategies use."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, field

from baton.request.commands import EngineInfo, EngineStatus, Lease, Role
from baton.request.errors import BatonError, Draining, EngineLost, InvalidRequest, Overloaded
from baton.request.events import Event
from baton.request.generation import Request
from baton.router.links.link import Link
from baton.router.members.member import Member, log
from baton.router.members.prefixes import PrefixIndex, block_hashes
from baton.router.members.tripwire import Tripwire
from baton.router.metrics import TRANSFER_TIME, TRANSFERS
from baton.router.settings import RouterSettings

RELEASE_SECONDS = 60.0  # by then a lease has expired
TOTALS = (
    "steps",
    "preemptions",
    "computed_tokens",
    "cached_tokens",
    "generated_tokens",
    "kv_sent_tokens",
    "kv_received_tokens",
)


@dataclass(eq=False)
class Attempt:
    """One run of a strategy. Engines note here what the router must report or clean up."""

    tripwire: Tripwire
    visited: list[str]  # names of the engines that have worked on the request, in order
    leases: dict["Engine", str] = field(default_factory=dict)  # not yet ended by `start_generate`
    drained_from: "Engine | None" = None
    queued_seconds: float = 0.0


def position(index: int, length: int, name: str) -> int:
    """A token position, where a negative one counts from the end."""
    if not -length <= index <= length:
        raise InvalidRequest(f"{name} is {index}, but must be from {-length} to {length}, the prompt's length", name)
    return index + length if index < 0 else index


class Engine(Member):
    """An engine, in this command or on another host. Pick it from the pool before calling it.

    KV only fills a cache, so a declined reservation or a failed transfer is not an error here: `start_generate`
    computes whatever did not arrive.
    """

    def __init__(self, name: str, link: Link, settings: RouterSettings) -> None:
        super().__init__(name, settings, link.restarts)
        self.link = link
        link.on_lost, link.on_leaving = self._eject, self._leaves
        self.replaceable: Callable[[], bool] = lambda: False  # whether another engine could take its requests
        self.info: EngineInfo | None = None  # kept while it is down
        self.status: EngineStatus | None = None  # None while it is down
        self.totals: Counter[str] = Counter()  # the `TOTALS` of its status, carried over restarts
        self.prefixes = PrefixIndex()
        self.attempts: dict[str, Attempt] = {}  # those that hold a permit, by request id
        self._tripwires: set[Tripwire] = set()  # of other calls in progress
        self._departing: set[str] = set()  # drained requests that have yet to fetch their KV
        self._foreign_load = 0
        self._begun = 0
        self._probing = asyncio.Lock()
        self._last_totals: Counter[str] = Counter()

    @property
    def role(self) -> Role:
        return self.info.role if self.info else "both"

    @property
    def model_names(self) -> list[str]:
        return [self.info.model] if self.info else []

    @property
    def load(self) -> int:
        """Requests in progress, with those of other routers and API workers as of the last health check."""
        return self.active + self._foreign_load

    async def prep_recv(self, request: Request, end: int = -1) -> Lease:
        """Reserve room for the KV of the request's tokens before `end`. The lease covers those that it lacks."""
        attempt, tokens = self._attempt(request), request.prompt + request.output
        end = position(end, len(tokens), "end")
        if self.link.moves_kv and end:
            attempt.leases[self] = request.id  # noted first, since the call may be cancelled after it took effect
            try:
                return await self.link.prep_recv(request.id, tokens[:end])
            except BatonError as error:
                self._note(error)
                self._transfer_failed(error)
        return Lease(request.id, "", [], "", end, end)

    async def remote_send(self, request: Request, to: Lease) -> None:
        """Compute the KV that the lease covers, and return once its engine holds it."""
        await self.send_kv(request, to, self._attempt(request))

    async def start_generate(self, request: Request, lease: Lease | str | None = None) -> AsyncGenerator[Event, None]:
        """Generate to the end. This ends the lease, and keeps what arrived under it."""
        attempt = self._attempt(request)
        self._visit(attempt)
        self.prefixes.add(block_hashes(request.prompt))
        name = lease.name if isinstance(lease, Lease) else lease
        events = self.link.generate(request, name or attempt.leases.get(self))
        try:
            first = await anext(events)
            attempt.leases.pop(self, None)
            yield first
            async for event in events:
                yield event
        except BatonError as error:
            if isinstance(error, Draining):
                attempt.drained_from = self
                self._departing.add(request.id)
            self._note(error)
            raise
        finally:
            await events.aclose()

    async def release(self, lease: Lease) -> None:
        """Give a reservation back early. The router does so anyway when the strategy ends."""
        with contextlib.suppress(BatonError):
            async with self.watched():
                await self.link.release(lease.name)

    # What follows is the router's, and no part of the interface for strategies.

    @property
    def idle(self) -> bool:
        return not self.active and not self._departing

    def let_go(self, request_id: str) -> None:
        self._departing.discard(request_id)
        self.link.let_go(request_id)

    async def send_kv(self, request: Request, to: Lease, attempt: Attempt) -> None:
        if to.begin == to.end or attempt.leases.keys() == {self}:  # nothing is missing, or it would send to itself
            return
        start = time.monotonic()
        try:
            async with self.watched():
                await self.link.remote_send((request.prompt + request.output)[: to.end], to.begin, to)
        except BatonError as error:
            self._note(error)
            self._transfer_failed(error)
        else:
            self._visit(attempt)
            TRANSFERS.labels("done").inc()
            TRANSFER_TIME.observe(time.monotonic() - start)

    async def end_lease(self, name: str) -> None:
        """Keeps trying through an outage, because an engine that was frozen or cut off comes back with its leases."""
        with contextlib.suppress(TimeoutError, BatonError):
            async with asyncio.timeout(RELEASE_SECONDS):
                while True:
                    with contextlib.suppress(EngineLost):
                        async with self.watched():
                            return await self.link.release(name)
                    await asyncio.sleep(self._settings.health_interval)

    @contextlib.asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """A block that ends with `EngineLost` if the engine freezes or is cut off."""
        if self.status is None:
            raise EngineLost(self.trouble or f"{self.name} is starting")
        async with Tripwire() as tripwire:
            self._tripwires.add(tripwire)
            try:
                yield
            finally:
                self._tripwires.discard(tripwire)

    def admit(self, request_id: str, attempt: Attempt) -> None:
        self.attempts[request_id] = attempt
        self.active += 1
        self._begun += 1

    def dismiss(self, request_id: str) -> None:
        del self.attempts[request_id]
        self.active -= 1

    async def refresh(self, patience: float) -> None:
        """Bring `status` up to date if that is quick. Ejection is left to the health checks."""
        with contextlib.suppress(TimeoutError, BatonError):
            async with asyncio.timeout(patience), self.watched():
                await self._probe()

    async def close(self) -> None:
        await self.link.close()

    async def _probe(self) -> None:
        async with self._probing:  # one at a time, so that an old status never replaces a newer one
            await self._read_status()

    async def _read_status(self) -> None:
        ours = self.active - self._begun
        status = await self.link.status()
        if self.status is None or self.info is None or self.info.fingerprint != status.fingerprint:
            self.info = await self.link.info()
            self.prefixes = PrefixIndex(self.info.kv_tokens)
            self.status = status
            self.on_change()
        self.status = status
        for name in TOTALS:
            now, last = getattr(status, name), self._last_totals[name]
            self.totals[name] += now - last if now >= last else now
            self._last_totals[name] = now
        # All that we had there at any time during the call may be in its count.
        self._foreign_load = max(0, status.running + status.waiting - (ours + self._begun))
        self._set_state("draining" if status.state == "draining" else "up")

    def _leaves(self) -> bool:
        self._set_state("draining")
        return self.replaceable()

    def _fell_silent(self) -> None:
        if self.status or not self.link.restarts:  # otherwise it is still loading its model
            super()._fell_silent()

    def _eject(self, trouble: str) -> None:
        self.status, self._foreign_load = None, 0
        super()._eject(trouble)
        self.interrupt(trouble)

    def interrupt(self, trouble: str) -> None:
        """End all calls in progress with `EngineLost`."""
        for tripwire in (*self._tripwires, *(attempt.tripwire for attempt in self.attempts.values())):
            tripwire.trip(EngineLost(trouble))

    def _attempt(self, request: Request) -> Attempt:
        if request.id not in self.attempts:
            raise BatonError(f"the strategy used {self.name} without a permit: get it from pool.pick() first")
        return self.attempts[request.id]

    def _visit(self, attempt: Attempt) -> None:
        if self.name not in attempt.visited:
            attempt.visited.append(self.name)

    def _note(self, error: BatonError) -> None:
        if isinstance(error, EngineLost):
            self.suspect(error.message)
        elif isinstance(error, Draining) and self.state == "up":
            self._set_state("draining")

    def _transfer_failed(self, error: BatonError) -> None:
        declined = isinstance(error, Overloaded | Draining)
        TRANSFERS.labels("declined" if declined else "failed").inc()
        if not declined:
            log.warning("a KV transfer failed at %s, so the KV is computed again: %s", self.name, error.message)
