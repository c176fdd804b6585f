"""Permits, and the queue for them. Clients take turns, and each one's requests go by priority, then by arrival."""

import asyncio
import bisect
import heapq
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from baton.request.errors import EngineLost, Overloaded, Unavailable
from baton.router.members.member import Member
from baton.router.settings import RouterSettings

Candidates = Callable[[], Sequence[Member]]  # asked again whenever the fleet changes; it may raise a `BatonError`
Cost = Callable[[Any], Any]  # of a member; the lowest wins

_arrivals = itertools.count()


@dataclass(eq=False)
class Ticket:
    """A client request's place in line. All its choices and attempts share it."""

    client: str = ""
    priority: int = 0
    patient: bool = True  # it waits out an outage; otherwise its sender has other places to try
    admitted: bool = False  # it has had a permit, so a full queue no longer refuses it
    number: int = field(default_factory=lambda: next(_arrivals))

    @property
    def place(self) -> tuple[int, int]:
        return self.priority, self.number


@dataclass(eq=False)
class Claim:
    """Asks for one member from each of `wants`, all at once."""

    ticket: Ticket
    wants: Sequence[Candidates]
    cost: Cost
    take: Callable[[Sequence[Member]], None]  # called the moment they are chosen, to count the permits
    held: Sequence[Member] = ()  # whose permits it has already
    answer: asyncio.Future[None] = field(default_factory=lambda: asyncio.get_running_loop().create_future())


class PermitQueue:
    def __init__(self, settings: RouterSettings, members: Candidates) -> None:
        self._settings = settings
        self._members = members
        self._claims: list[Claim] = []  # by their tickets' places
        self._served: dict[str, int] = {}  # when each client with a claim last got a permit, in picks
        self._picks = itertools.count(1)
        self._dispatch_due = False

    def __len__(self) -> int:
        return len(self._claims)

    async def wait(self, claim: Claim) -> float:
        """The seconds until `claim.take` was called. The caller gives those permits back, even if cancelled here."""
        start = time.monotonic()
        bisect.insort(self._claims, claim, key=lambda other: other.ticket.place)
        try:
            self._dispatch()
            if not claim.answer.done():
                self._refuse_at_once(claim)
                await self._wait_in_line(claim)
            claim.answer.result()
        finally:
            if not claim.answer.done():
                self._claims.remove(claim)
                self.wake()  # it may have stood in the way of others
            elif not claim.answer.cancelled():
                claim.answer.exception()  # asyncio logs an error that nobody has looked at
        return time.monotonic() - start

    def wake(self) -> None:
        """Call this when a permit is free or a member has changed."""
        if self._claims and not self._dispatch_due:
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _refuse_at_once(self, claim: Claim) -> None:
        ticket = claim.ticket
        for members in (want() for want in claim.wants):
            hopeless = members and not any(member.worth_waiting_for(ticket.patient) for member in members)
            if hopeless and not (ticket.admitted and ticket.patient):
                raise (Unavailable if ticket.patient else EngineLost)(f"no engine is in service{_causes(members)}")
        if not ticket.admitted:
            self._make_room(ticket)

    def _make_room(self, newcomer: Ticket) -> None:
        """A full queue refuses the last request of the client that has the most in it."""
        tickets = dict.fromkeys(claim.ticket for claim in self._claims if not claim.ticket.admitted)
        if len(tickets) <= self._settings.queue:
            return
        lines: dict[str, list[Ticket]] = {}
        for ticket in tickets:
            lines.setdefault(ticket.client, []).append(ticket)
        refused = max(lines.values(), key=lambda line: (len(line), line[0].client == newcomer.client))[-1]
        for claim in self._claims:
            if claim.ticket is refused:
                full = f"every engine is busy and the queue is full (--queue {self._settings.queue})"
                claim.answer.set_exception(Overloaded(full))
        self._claims = [claim for claim in self._claims if claim.ticket is not refused]

    async def _wait_in_line(self, claim: Claim) -> None:
        timeout = self._settings.queue_timeout
        while not claim.answer.done() and not (await asyncio.wait([claim.answer], timeout=timeout))[0]:
            options = [want() for want in claim.wants]
            out = next((members for members in options if not any(m.state == "up" for m in members)), None)
            if out is not None:
                raise Unavailable(f"no engine was in service within {timeout:g} s (--queue-timeout){_causes(out)}")
            # A request under way keeps waiting, unless it holds permits that others may wait for.
            if not claim.ticket.admitted or claim.held:
                raise Unavailable(f"no engine became free within {timeout:g} s (--queue-timeout)")

    def _dispatch(self) -> None:
        self._dispatch_due = False
        spoken_for: set[Member] = set()  # wanted by an earlier claim, which a later one must not starve
        saturated = False
        for claim in self._in_turn():
            if saturated and not claim.held:
                continue
            try:
                options = [want() for want in claim.wants]
                chosen = self._choose(claim, options, spoken_for)
            except Exception as error:  # also from a user's cost function, which must fail its own request only
                claim.answer.set_exception(error)
                continue
            if chosen is None:
                spoken_for.update(*options)
                in_service = [member for member in self._members() if member.state == "up"]
                saturated = bool(in_service) and all(m in spoken_for or not m.has_room for m in in_service)
                continue
            for member in chosen:
                member.last_picked = self._served[claim.ticket.client] = next(self._picks)
            claim.ticket.admitted = True
            claim.take(chosen)
            claim.answer.set_result(None)
        self._claims = [claim for claim in self._claims if not claim.answer.done()]

    def _in_turn(self) -> Iterator[Claim]:
        """Always the next claim of the client that was served longest ago, which `_dispatch` changes meanwhile."""
        lines: dict[str, list[Claim]] = {}
        for claim in reversed(self._claims):
            lines.setdefault(claim.ticket.client, []).append(claim)
        self._served = served = {client: self._served.get(client, 0) for client in lines}
        turns = sorted((served[client], line[-1].ticket.number, client) for client, line in lines.items())
        while turns:
            _, number, client = heapq.heappop(turns)
            line, last = lines[client], served[client]
            while line and served[client] == last:
                yield line.pop()
            if line:
                heapq.heappush(turns, (served[client], number, client))

    def _choose(self, claim: Claim, options: list[Sequence[Member]], spoken_for: set[Member]) -> list[Member] | None:
        chosen: list[Member] = []
        for members in options:
            free = [m for m in members if m in claim.held or (m not in spoken_for and m.has_room)]
            if not free:
                return None
            chosen.append(min(free, key=lambda member: (member in chosen, claim.cost(member))))
        return chosen


def _causes(members: Sequence[Member]) -> str:
    causes = "; ".join(member.trouble or f"{member.name} is {member.state}" for member in members[:3])
    return f": {causes}" if causes else ""
