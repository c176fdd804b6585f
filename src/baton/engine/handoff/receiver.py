"""Leases: pages reserved for KV that another engine will send. Senders name positions, never pages."""

import hmac
import secrets
import time
from dataclasses import dataclass

import numpy as np

from baton.engine.handoff.chunk import Chunk, hash_tokens
from baton.engine.jobs import Job
from baton.engine.pool import PageTable, pages_for
from baton.engine.runner import Runner
from baton.engine.scheduler import Scheduler
from baton.request.commands import Done, Lease
from baton.request.errors import BatonError, Conflict, InvalidRequest, NotFound, Overloaded
from baton.request.events import Failed
from baton.wire import Listener, Lost

MAX_LEASES = 4096  # one for a cached prefix takes no pages, so the pool alone does not bound them


@dataclass(eq=False)
class _Reservation:
    lease: Lease
    tokens: list[int]
    table: PageTable
    expires: float
    filled: int  # tokens whose KV is here
    kept: int  # of those, the ones that were cached or came in a finished send


class Receiver:
    def __init__(
        self, listeners: list[Listener[Chunk]], scheduler: Scheduler[Job], runner: Runner, seconds: float
    ) -> None:
        self.listeners = listeners
        self.reservations: dict[str, _Reservation] = {}
        self.received_tokens = 0
        self._scheduler, self._pool, self._runner, self._seconds = scheduler, scheduler.pool, runner, seconds

    def reserve(self, name: str, tokens: list[int], fingerprint: str) -> Lease:
        if name in self.reservations:
            raise Conflict(f"{name!r} has a live lease already", param="user")
        if len(self.reservations) >= MAX_LEASES:
            raise Overloaded(f"the engine holds its limit of {MAX_LEASES} leases")
        table = PageTable()
        found = self._pool.acquire(table, tokens, len(tokens), self._scheduler.pages_wanted())
        if found is None:
            raise Overloaded(f"the KV pool cannot spare {pages_for(len(tokens))} pages now")
        cached, copy = found
        if copy:
            self._runner.copy(copy)
        addresses = [listener.address for listener in self.listeners]
        lease = Lease(name, secrets.token_urlsafe(18), addresses, fingerprint, cached, len(tokens))
        self.reservations[name] = _Reservation(lease, tokens, table, time.monotonic() + self._seconds, cached, cached)
        return lease

    def release(self, name: str, claimed: bool = False) -> None:
        """The request that claims a lease also gets the part of a send that broke off."""
        if held := self.reservations.pop(name, None):
            self._pool.release(held.table, held.tokens, held.filled if claimed else held.kept)

    def release_all(self) -> None:
        for name in list(self.reservations):
            self.release(name)

    def poll(self, expire: bool) -> None:
        for listener in self.listeners:
            for peer, chunk in listener.receive(0):
                if not isinstance(chunk, Lost):
                    try:
                        self._accept(chunk)
                        listener.send(peer, [Done(chunk.id)])
                    except BatonError as error:
                        listener.send(peer, [Failed(chunk.id, error.to_problem())])
        if expire:
            now = time.monotonic()
            for name in [name for name, held in self.reservations.items() if held.expires <= now]:
                self.release(name)

    def close(self) -> None:
        for listener in self.listeners:
            listener.close()

    def _accept(self, chunk: Chunk) -> None:
        held, rows, now = self.reservations.get(chunk.lease), chunk.rows, time.monotonic()
        if not (held and now < held.expires and hmac.compare_digest(chunk.secret.encode(), held.lease.secret.encode())):
            raise NotFound("the receiver has no such lease: it expired, was released or never was")
        if chunk.fingerprint != held.lease.fingerprint:
            raise Conflict(f"the KV has fingerprint {chunk.fingerprint}, and the receiver {held.lease.fingerprint}")
        if rows.dtype != np.uint16 or rows.shape[1:] != (self._runner.token_bytes // 2,):
            raise InvalidRequest(f"KV rows must be {self._runner.token_bytes} bytes of uint16")
        last = chunk.begin + len(rows)
        if not (0 <= chunk.begin <= held.filled and last <= chunk.end <= held.lease.end):
            wanted = f"[{held.filled}, {held.lease.end})"
            raise InvalidRequest(f"the range [{chunk.begin}, {chunk.end}) does not fit the lease, which lacks {wanted}")
        if chunk.token_hash != hash_tokens(held.tokens[: chunk.end]):
            raise InvalidRequest("the token hash differs: the KV is of another prompt than the lease", param="prompt")
        held.expires = now + self._seconds
        if last > held.filled:
            self._runner.write(held.table, held.filled, rows[held.filled - chunk.begin :])
            self.received_tokens += last - held.filled
            held.filled = last
        if held.kept < last == chunk.end:
            held.kept = last
            self._pool.share(held.table, held.tokens, last)
