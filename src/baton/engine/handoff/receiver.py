"""Leases: pages reserved for KV that another engine will send. Senders name positions, never pages.

A thread owns the sockets and fills the pages. Only the step loop touches the pool.
"""

import hmac
import secrets
import time
from dataclasses import dataclass, field
from threading import Lock

import numpy as np

from baton.backends.layer_cache import PAGE_TOKENS
from baton.engine.handoff.background import Alarm, Background
from baton.engine.handoff.chunk import Chunk, hash_tokens
from baton.engine.jobs import Jobs
from baton.engine.pool import PageTable, pages_for
from baton.engine.runner import Runner
from baton.request.commands import Done, KvLease, PrepRecv
from baton.request.errors import BatonError, Conflict, InvalidRequest, NotFound, Overloaded
from baton.request.events import Failed
from baton.wire import Listener, Lost, wait

MAX_LEASES = 4096  # one for a cached prefix takes no pages, so the pool alone does not bound them


@dataclass(eq=False)
class _Reservation:
    lease: KvLease
    tokens: list[int]
    table: PageTable
    expires: float
    filled: int  # tokens whose KV is here
    kept: int  # of those, the ones that were cached or came in a finished send
    token_hashes: dict[int, bytes] = field(default_factory=dict)  # by the end of a send, which has many chunks
    state_due: tuple[int, int] | None = None  # of the state that is arriving: the tokens it has seen, and its next byte


class Receiver:
    def __init__(self, listeners: list[Listener[Chunk]], jobs: Jobs, runner: Runner, seconds: float) -> None:
        self._listeners = listeners
        self.reservations: dict[str, _Reservation] = {}
        self.received_tokens = 0
        self._jobs, self._pool, self._runner, self._seconds = jobs, jobs.scheduler.pool, runner, seconds
        self._lock = Lock()  # is held for one chunk at a time, and to take pages from a reservation
        self._thread = Background("kv-receiver", self._turn)

    def reserve(self, command: PrepRecv) -> KvLease:
        name, tokens, fingerprint = command.name, command.tokens, self._jobs.variants.find(command.adapter).fingerprint
        if name in self.reservations:
            raise Conflict(f"{name!r} has a live lease already", param="user")
        if len(self.reservations) >= MAX_LEASES:
            raise Overloaded(f"the engine holds its limit of {MAX_LEASES} leases")
        self._share_finished()
        table = PageTable(namespace=(fingerprint, command.cache_salt))
        found = self._pool.acquire(table, tokens, len(tokens), self._jobs.scheduler.pages_wanted())
        if found is None:
            raise Overloaded(f"the KV pool cannot spare {pages_for(len(tokens))} pages now")
        cached = found.tokens
        self._runner.copy(found.copies)
        addresses = [listener.address for listener in self._listeners]
        lease = KvLease(name, secrets.token_urlsafe(18), addresses, fingerprint, cached, len(tokens))
        self.reservations[name] = _Reservation(lease, tokens, table, time.monotonic() + self._seconds, cached, cached)
        return lease

    def release(self, name: str, claimed: bool = False) -> None:
        """The request that claims a lease also gets the part of a send that broke off."""
        if name in self.reservations:
            with self._lock:
                held = self.reservations.pop(name)
            self._pool.release(held.table, held.tokens, held.filled if claimed else held.kept)

    def release_all(self) -> None:
        for name in list(self.reservations):
            self.release(name)

    def poll(self, expire: bool) -> None:
        self._thread.check()
        self._share_finished()
        if expire:
            now = time.monotonic()
            for name in [name for name, held in self.reservations.items() if held.expires <= now]:
                self.release(name)

    def close(self) -> None:
        self._thread.stop()
        for listener in self._listeners:
            listener.close()

    def _share_finished(self) -> None:
        for held in self.reservations.values():
            if held.kept // PAGE_TOKENS > held.table.shared:
                with self._lock:
                    self._pool.share(held.table, held.tokens, held.kept)

    def _turn(self, alarm: Alarm) -> None:
        wait([alarm, *self._listeners], None)
        for listener in self._listeners:
            for peer, chunk in listener.receive(0):
                if not isinstance(chunk, Lost):
                    try:
                        with self._lock:
                            self._accept(chunk)
                        listener.send(peer, [Done(chunk.id)])
                    except BatonError as error:
                        listener.send(peer, [Failed(chunk.id, error.to_problem())])

    def _accept(self, chunk: Chunk) -> None:
        held, now = self.reservations.get(chunk.lease), time.monotonic()
        if not (held and now < held.expires and hmac.compare_digest(chunk.secret.encode(), held.lease.secret.encode())):
            raise NotFound("the receiver has no such lease: it expired, was released or never was")
        if chunk.fingerprint != held.lease.fingerprint:
            raise Conflict(f"the KV has fingerprint {chunk.fingerprint}, and the receiver {held.lease.fingerprint}")
        if not 0 <= chunk.end <= held.lease.end:
            raise self._misfit(held, chunk)
        if chunk.end not in held.token_hashes:
            held.token_hashes[chunk.end] = hash_tokens(held.tokens[: chunk.end], held.table.namespace[1])
        if chunk.token_hash != held.token_hashes[chunk.end]:
            raise InvalidRequest("the token hash differs: the KV is of another prompt than the lease", param="prompt")
        if chunk.data.dtype != np.uint8:
            raise InvalidRequest("KV must come as bytes")
        if chunk.data.ndim == 1:
            self._accept_state(held, chunk)
        else:
            self._accept_rows(held, chunk)
        held.expires = now + self._seconds

    def _accept_rows(self, held: _Reservation, chunk: Chunk) -> None:
        rows, cache = chunk.data, self._runner.cache
        if rows.shape[1:] != (cache.token_bytes,):
            raise InvalidRequest(f"KV rows must have {cache.token_bytes} bytes")
        last = chunk.begin + len(rows)
        if not (0 <= chunk.begin <= held.filled and last <= chunk.end):
            raise self._misfit(held, chunk)
        if last > held.filled:
            cache.write(held.table.pages, held.filled, rows[held.filled - chunk.begin :])
            self.received_tokens += last - held.filled
            held.filled = last
        if held.kept < last == chunk.end:
            held.kept = last

    def _accept_state(self, held: _Reservation, chunk: Chunk) -> None:
        cache, last = self._runner.cache, chunk.begin + len(chunk.data)
        in_order = chunk.begin == 0 or held.state_due == (chunk.end, chunk.begin)
        if not (in_order and chunk.begin < last <= cache.state_bytes and chunk.end <= held.kept):
            raise InvalidRequest(f"a state has {cache.state_bytes} bytes, which come in order and after the KV")
        cache.write_state(held.table.state, chunk.begin, chunk.data)
        held.state_due = chunk.end, last
        held.table.state_tokens = chunk.end if last == cache.state_bytes else 0

    @staticmethod
    def _misfit(held: _Reservation, chunk: Chunk) -> InvalidRequest:
        wanted = f"[{held.filled}, {held.lease.end})"
        return InvalidRequest(f"the range [{chunk.begin}, {chunk.end}) does not fit the lease, which lacks {wanted}")
