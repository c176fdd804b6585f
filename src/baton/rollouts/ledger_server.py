"""The ledger's process: it answers requests, keeps those that must wait, and ends the holds of lost clients.

A lease lasts as long as its holder's connection. ZeroMQ's own threads keep that alive, whatever Python is busy with.
"""

import contextlib
import math
import secrets
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from baton.request.errors import BatonError, Conflict, SetupError, Unavailable
from baton.rollouts import messages as m
from baton.rollouts.errors import DiskFull, RowsError, TimedOut
from baton.rollouts.journal import Journal
from baton.rollouts.ledger import Capacity, Ledger
from baton.rollouts.samplers import load_samplers
from baton.wire import Listener, Lost, Peer, create_transport
from baton.workers import Context

_UNITLESS_SECONDS = 30  # for so long puts wait for a unit to come up, and then they fail
_DROP_SECONDS = 0.05  # unless a put may be waiting for the room, drops in quick succession travel together
_RETURN_SECONDS = 5  # for so long after a restart, leases wait for their holders

Waiter = m.Reserve | m.Restore | m.Take
Ticket = tuple[Peer, int]  # whom to answer, and under which number


@dataclass(frozen=True)
class LedgerConfig:
    address: str
    capacity: Capacity | None
    samplers: list[str]  # FILE.py:NAME
    key: str | None
    encrypt: bool
    data: Path | None = None


def run_ledger(config: LedgerConfig, context: Context) -> None:
    """Reports its address, and the units that it has known."""
    samplers = load_samplers(config.samplers)
    transport = create_transport(key=config.key, encrypt=config.encrypt, max_backlog=4 << 30)
    with contextlib.ExitStack() as stack:
        journal, epoch = None, 1 + secrets.randbits(30)
        if config.data:
            journal = stack.enter_context(contextlib.closing(Journal(config.data, config.capacity, samplers)))
        # Block numbers differ from run to run, so that a stale location can never match another run's bytes.
        ledger = journal.ledger if journal else Ledger(config.capacity, samplers, first_block=epoch << 32)
        listener = stack.enter_context(transport.listen(config.address, tuple[int, m.LedgerRequest]))
        context.on_stop(listener.wake)
        context.ready([listener.address, [unit for unit, size in ledger.space.units.items() if size]])
        server = LedgerServer(ledger, listener, journal.epoch if journal else epoch, journal)
        while not context.stopping:
            context.beat()
            server.turn()


class LedgerServer:
    """Replies and drops leave at the end of a turn, once the journal has the changes that they tell of."""

    def __init__(self, ledger: Ledger, listener: Listener[Any], epoch: int, journal: Journal | None) -> None:
        self._ledger, self._listener, self._epoch, self._journal = ledger, listener, epoch, journal
        self._outbox: list[tuple[Ticket, m.QueueReply | m.Drop]] = []
        self._return_by = time.monotonic() + _RETURN_SECONDS
        self._waiting: dict[Ticket, tuple[Waiter, float]] = {}  # with deadlines, oldest first
        self._units: dict[Peer, str] = {}
        self._had_unit_at = time.monotonic()
        self._dropped_at = 0.0
        self._drop_numbers = count(1)
        self._drops: dict[int, tuple[str, m.Drop]] = {}  # sent, and not yet confirmed
        self._statuses: dict[Ticket, set[int]] = {}  # the drops that each waits for, so that it shows them

    def turn(self) -> None:
        soonest = min((end + self._grace(request) for request, end in self._waiting.values()), default=math.inf)
        items = self._listener.receive(min(max(soonest - time.monotonic(), 0), 0.5))
        for peer, item in items:
            if isinstance(item, Lost):
                self._lose(peer)
            else:
                self._answer((peer, item[0]), item[1])
        if late := self._journal is not None and time.monotonic() > self._return_by:
            self._return_by = math.inf
            self._journal.ledger.release_absent()
        if self._ledger.capacity or time.monotonic() >= self._dropped_at + _DROP_SECONDS:
            self._send_drops()
        self._retry(changed=bool(items) or late)
        for ticket, drops in list(self._statuses.items()):
            if drops.isdisjoint(self._drops):
                del self._statuses[ticket]
                self._reply(ticket, self._ledger.status())
        self._send_outbox()

    def _send_outbox(self) -> None:
        journal = self._journal
        if journal and not journal.flush():
            return
        outbox, self._outbox = self._outbox, []
        for ticket, message in outbox:
            if journal and isinstance(message, m.RowsStored | m.Located):
                message = replace(message, mark=journal.mark)
            self._send(ticket, message)
        if journal:
            journal.tidy()

    def _answer(self, ticket: Ticket, request: m.LedgerRequest) -> bool:
        try:
            reply = self._handle(ticket, request)
        except DiskFull as error:
            self._send(ticket, m.Declined(error.to_problem()))
            return True
        except BatonError as error:
            reply = m.Declined(error.to_problem(), error.rows if isinstance(error, RowsError) else [])
        if reply is not None:
            self._reply(ticket, reply)
        return reply is not None

    def _handle(self, ticket: Ticket, request: m.LedgerRequest) -> m.QueueReply | None:
        ledger, (peer, number) = self._ledger, ticket
        match request:
            case m.Reserve() | m.Restore() | m.Take():
                reply = self._attempt(peer, request)
                if reply is None and ticket not in self._waiting:
                    patience = (
                        math.inf if isinstance(request, m.Restore) or request.timeout is None else request.timeout
                    )
                    self._waiting[ticket] = request, time.monotonic() + patience
                return reply
            case m.Commit():
                rows = ledger.commit(request.hold, request.put).rows
                return m.RowsStored(rows, None if self._journal and self._journal.trouble else ledger.grant(peer))
            case m.Acknowledge():
                ledger.acknowledge(request.hold)
                return m.Confirmed()
            case m.ReleaseHold():
                ledger.release(request.hold)
                return m.Confirmed()
            case m.Locate():
                return ledger.locate(request)
            case m.Clear():
                ledger.clear(request)
                return m.Confirmed()
            case m.Dropped() if number in self._drops:
                ledger.space.dropped(*self._drops.pop(number))
            case m.Pin():
                return ledger.pin(peer)
            case m.ListTokens():
                return m.PutTokens(ledger.tokens(request.partition))
            case m.GetQueueStatus():
                self._send_drops()
                self._statuses[ticket] = set(self._drops)
            case m.StopWaiting() if ticket in self._waiting:
                del self._waiting[ticket]
                raise Conflict("the request was cancelled")
            case m.Greet():
                return self._greet(peer, request)
            case m.JoinLedger():
                return self._join(peer, request)
        return None

    def _greet(self, peer: Peer, greet: m.Greet) -> m.Greeted:
        """A client's row numbers must still mean the same rows."""
        if greet.epoch not in (None, self._epoch):
            raise Unavailable("was restarted, without its rows")
        if self._journal and not self._journal.reaches(greet.mark):
            raise Unavailable("has lost its latest changes, as a power cut can make it")
        self._ledger.greet(peer, greet.client, greet.leases)
        return m.Greeted(self._epoch, self._journal is not None, self._ledger.space.new_blocks(0))

    def _join(self, peer: Peer, join: m.JoinLedger) -> m.Greeted:
        if join.epoch not in (0, self._epoch):
            raise SetupError(f"the folder {join.unit} belongs to another queue than the ledger.sqlite beside it")
        for former in [other for other, unit in self._units.items() if unit == join.unit]:
            self._lose(former)
        self._units[peer] = join.unit
        self._ledger.add_unit(join.unit, join.address, join.held)
        return m.Greeted(self._epoch, self._journal is not None, self._ledger.space.new_blocks(0))

    def _attempt(self, peer: Peer, request: Waiter) -> m.QueueReply | None:
        if isinstance(request, m.Take):
            return self._ledger.take(peer, request)
        if self._journal and self._journal.trouble:
            raise DiskFull(self._journal.trouble.message)
        if not self._units and time.monotonic() < self._had_unit_at + _UNITLESS_SECONDS:
            return None
        if isinstance(request, m.Restore):
            return self._ledger.restore(peer, request)
        return self._ledger.reserve(peer, request)

    def _retry(self, changed: bool) -> None:
        # Twice, because a take that deals can serve another rank that was passed over just before.
        for last in (False, True):
            answered = False
            for ticket, (request, deadline) in list(self._waiting.items()):
                if (changed or not self._units) and self._answer(ticket, request):
                    answered = True
                elif (
                    last and not isinstance(request, m.Restore) and time.monotonic() >= deadline + self._grace(request)
                ):
                    error = TimedOut(f"after {request.timeout:g} s: {self._ledger.explain_wait(request)}")
                    self._send(ticket, m.Declined(error.to_problem()))
                else:
                    continue
                del self._waiting[ticket]
            changed = answered

    def _grace(self, request: Waiter) -> float:
        """A put right after a clear must not time out while the units are still freeing its room."""
        return 1.0 if self._drops and isinstance(request, m.Reserve) else 0.0

    def _send_drops(self) -> None:
        if drops := self._ledger.take_drops():
            self._dropped_at = time.monotonic()
        for peer, unit in self._units.items():
            if unit in drops:
                number = next(self._drop_numbers)
                self._drops[number] = unit, drops[unit]
                self._outbox.append(((peer, number), drops.pop(unit)))
        for unit, drop in drops.items():  # a durable unit that is down hears of them when it joins
            self._ledger.space.dropped(unit, drop)

    def _lose(self, peer: Peer) -> None:
        self._waiting = {ticket: waiter for ticket, waiter in self._waiting.items() if ticket[0] != peer}
        self._ledger.release_all(peer)
        if unit := self._units.pop(peer, None):
            self._had_unit_at = time.monotonic()
            self._drops = {number: drop for number, drop in self._drops.items() if drop[0] != unit}
            self._ledger.lose_unit(unit)

    def _reply(self, ticket: Ticket, reply: m.QueueReply) -> None:
        self._outbox.append((ticket, reply))

    def _send(self, ticket: Ticket, message: m.QueueReply | m.Drop) -> None:
        self._listener.send(ticket[0], [(ticket[1], message)])
