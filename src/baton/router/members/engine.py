"""The handle on one engine that strategies use."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from baton.request.commands import KvLease, PrepRecv, Release, RemoteSend, Reserved
from baton.request.errors import BatonError, Draining, EngineLost, InvalidRequest, Overloaded
from baton.request.events import Event
from baton.request.generation import Request
from baton.request.revisions import WEIGHTS
from baton.router.links.link import Link
from baton.router.members.member import log
from baton.router.members.monitor import MonitoredEngine
from baton.router.members.tripwire import Tripwire
from baton.router.metrics import TRANSFER_TIME, TRANSFERS
from baton.router.settings import RouterSettings

RELEASE_SECONDS = 60.0  # by then a lease has expired


@dataclass(eq=False)
class Attempt:
    """One run of a strategy. Engines note here what the router must report or clean up."""

    tripwire: Tripwire
    visited: list[str]  # names of the engines that have worked on the request, in order
    prompt_hashes: Callable[[], list[int]]
    leases: dict["Engine", str] = field(default_factory=dict)  # not yet ended by `start_generate`
    drained_from: "Engine | None" = None
    queued_seconds: float = 0.0


def position(index: int, length: int, name: str) -> int:
    """A token position, where a negative one counts from the end."""
    if not -length <= index <= length:
        raise InvalidRequest(f"{name} is {index}, but must be from {-length} to {length}, the prompt's length", name)
    return index + length if index < 0 else index


class Engine(MonitoredEngine):
    """An engine, in this command or on another host. Pick it from the pool before calling it.

    KV only fills a cache, so a declined reservation or a failed transfer is not an error here: `start_generate`
    computes whatever did not arrive.
    """

    def __init__(self, name: str, link: Link, settings: RouterSettings) -> None:
        super().__init__(name, link, settings)
        self.attempts: dict[str, Attempt] = {}  # those that hold a permit, by request id
        self._departing: set[str] = set()  # drained requests that have yet to fetch their KV
        # By a prompt's identity, the choice that fetches its KV for all of them, and an event for when it is done.
        self._fetching: dict[int, tuple[str, asyncio.Event]] = {}

    async def prep_recv(self, request: Request, end: int = -1) -> KvLease:
        """Reserve room for the KV of the request's tokens before `end`. The lease covers those that it lacks."""
        attempt = self._attempt(request)
        end = position(end, len(request.prompt) + len(request.output), "end")
        if self.link.takes_commands and end and not request.pooled and await self._first_to_fetch(request):
            attempt.leases[self] = request.id  # noted first, since the call may be cancelled after it took effect
            tokens = (request.prompt + request.output)[:end]
            try:
                reply = await self.link.call(PrepRecv("", request.id, tokens, request.adapter, request.cache_salt))
                if isinstance(reply, Reserved):
                    return reply.lease
            except BatonError as error:
                self._transfer_failed(error)
        return KvLease(request.id, "", [], "", end, end)

    async def remote_send(self, request: Request, to: KvLease) -> None:
        """Compute the KV that the lease covers, and return once its engine holds it."""
        await self.send_kv(request, to, self._attempt(request))

    async def start_generate(self, request: Request, lease: KvLease | str | None = None) -> AsyncGenerator[Event, None]:
        """Generate to the end. This ends the lease, and keeps what arrived under it."""
        attempt = self._attempt(request)
        self._fetched(request.id)
        if self.state == "behind" or not self.serves(request.adapter):  # an update has come since the pick
            raise EngineLost(f"{self.name} has fallen behind the fleet")
        self._visit(attempt)
        if not request.pooled:
            self.prefixes.add(attempt.prompt_hashes())
        name = lease.name if isinstance(lease, KvLease) else lease
        wanted = self.plan.current.revisions.get(self.model, {})
        needs = {item: wanted[item] for item in (WEIGHTS, request.adapter) if item in wanted}
        events = self.link.generate(request, name or attempt.leases.get(self), needs)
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

    async def release(self, lease: KvLease) -> None:
        """Give a reservation back early. The router does so anyway when the strategy ends."""
        self._fetched(lease.name)
        with contextlib.suppress(BatonError):
            await self.ask(Release("", lease.name))

    # What follows is the router's, and no part of the interface for strategies.

    @property
    def idle(self) -> bool:
        return not self.active and not self._departing

    def let_go(self, request_id: str) -> None:
        self._departing.discard(request_id)
        self.link.let_go(request_id)

    async def send_kv(self, request: Request, to: KvLease, attempt: Attempt) -> None:
        if to.begin == to.end or attempt.leases.keys() == {self}:  # nothing is missing, or it would send to itself
            return
        start, tokens = time.monotonic(), (request.prompt + request.output)[: to.end]
        try:
            await self.ask(RemoteSend("", tokens, to.begin, to, request.adapter, request.cache_salt))
        except BatonError as error:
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
                        await self.ask(Release("", name))
                        return
                    await asyncio.sleep(self._settings.health_interval)

    def admit(self, request_id: str, attempt: Attempt) -> None:
        self.attempts[request_id] = attempt
        self.active += 1
        self._begun += 1

    def dismiss(self, request_id: str) -> None:
        del self.attempts[request_id]
        self._fetched(request_id)
        self.active -= 1

    def interrupt(self, trouble: str) -> None:
        super().interrupt(trouble)
        for attempt in self.attempts.values():
            attempt.tripwire.trip(EngineLost(trouble))

    async def _first_to_fetch(self, request: Request) -> bool:
        """False, once the KV is here, if another choice of the same prompt was fetching it."""
        if request.output:
            return True
        fetcher, done = self._fetching.setdefault(id(request.prompt), (request.id, asyncio.Event()))
        if fetcher != request.id:
            await done.wait()
        return fetcher == request.id

    def _fetched(self, request_id: str) -> None:
        for prompt in [prompt for prompt, (fetcher, _) in self._fetching.items() if fetcher == request_id]:
            self._fetching.pop(prompt)[1].set()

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
        self._note(error)
        declined = isinstance(error, Overloaded | Draining)
        TRANSFERS.labels("declined" if declined else "failed").inc()
        if not declined:
            log.warning("a KV transfer failed at %s, so the KV is computed again: %s", self.name, error.message)
