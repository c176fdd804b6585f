"""Permits, and the first-come queue for them."""

import asyncio
import bisect
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from baton.request.errors import EngineLost, Overloaded, Unavailable
from baton.router.members.member import Member
from baton.router.settings import RouterSettings

Candidates = Callable[[], Sequence[Member]]  # asked again whenever the fleet changes
Cost = Callable[[Any], Any]  # of a member; the lowest wins

_arrivals = itertools.count()


@dataclass(eq=False)
class Ticket:
    """A client request's place in line. All its choices and attempts share it."""

    number: int = field(default_factory=lambda: next(_arrivals))
    admitted: bool = False  # it has had a permit, so a full queue no longer refuses it
    patient: bool = True  # it waits out an outage; otherwise its sender has other places to try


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
        self._claims: list[Claim] = []  # by arrival
        self._picks = itertools.count(1)
        self._dispatch_due = False

    def __len__(self) -> int:
        return len(self._claims)

    async def wait(self, claim: Claim) -> float:
        """The seconds until `claim.take` was called. The caller gives those permits back, even if cancelled here."""
        start = time.monotonic()
        bisect.insort(self._claims, claim, key=lambda other: other.ticket.number)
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
        hopeful = ("up", "starting") if ticket.patient else ("up",)
        for members in (want() for want in claim.wants):
            if not (ticket.admitted and ticket.patient) and not any(member.state in hopeful for member in members):
                raise (Unavailable if ticket.patient else EngineLost)(_outage(members))
        if not ticket.admitted:
            waiting = {other.ticket for other in self._claims if not other.ticket.admitted}
            if len(waiting) > self._settings.queue:
                raise Overloaded(f"every engine is busy and the queue is full (--queue {self._settings.queue})")

    async def _wait_in_line(self, claim: Claim) -> None:
        timeout = self._settings.queue_timeout
        while not (await asyncio.wait([claim.answer], timeout=timeout))[0]:
            alive = all(any(member.state == "up" for member in want()) for want in claim.wants)
            # A request under way is first in line and keeps waiting, unless it holds permits that others may wait for.
            if not (alive and claim.ticket.admitted and not claim.held):
                what = "became free" if alive else "was in service"
                raise Unavailable(f"no engine {what} within {timeout:g} s (--queue-timeout)")

    def _dispatch(self) -> None:
        self._dispatch_due = False
        spoken_for: set[Member] = set()  # wanted by an earlier claim, which a later one must not starve
        waiting, saturated = [], False
        for claim in self._claims:
            if saturated and not claim.held:
                waiting.append(claim)
                continue
            try:
                options = [want() for want in claim.wants]
                chosen = self._choose(claim, options, spoken_for)
            except Exception as error:  # also from a user's cost function, which must fail its own request only
                claim.answer.set_exception(error)
                continue
            if chosen is None:
                spoken_for.update(*options)
                waiting.append(claim)
                saturated = all(member in spoken_for or not member.has_room for member in self._members())
                continue
            for member in chosen:
                member.last_picked = next(self._picks)
            claim.ticket.admitted = True
            claim.take(chosen)
            claim.answer.set_result(None)
        self._claims = waiting

    def _choose(self, claim: Claim, options: list[Sequence[Member]], spoken_for: set[Member]) -> list[Member] | None:
        chosen: list[Member] = []
        for members in options:
            free = [m for m in members if m in claim.held or (m not in spoken_for and m.has_room)]
            if not free:
                return None
            chosen.append(min(free, key=lambda member: (member in chosen, claim.cost(member))))
        return chosen


def _outage(members: Sequence[Member]) -> str:
    causes = "; ".join(member.trouble or f"{member.name} is {member.state}" for member in members[:3])
    return f"no engine is in service: {causes}" if causes else "no engine is in service"
