"""Computes a prompt's KV, or finds it cached. A thread posts each part while the step loop computes the next."""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from baton.backends.base import Bytes
from baton.backends.layer_cache import PAGE_TOKENS
from baton.engine.handoff.background import Alarm, Background
from baton.engine.handoff.chunk import Chunk, hash_tokens
from baton.engine.jobs import Job, Jobs
from baton.engine.pool import pages_for
from baton.engine.runner import Runner
from baton.engine.variants import Variant
from baton.request.commands import Done, KvLease, RemoteSend
from baton.request.errors import Conflict, InvalidRequest, SetupError, Unavailable
from baton.request.events import Failed
from baton.wire import Connection, Peer, PeerLost, Transport, wait

CHUNK_BYTES = 1 << 20  # ZeroMQ is fastest near this size
WINDOW_CHUNKS = 16  # unanswered by one receiver
CONNECT_SECONDS = 5.0
SILENCE_SECONDS = 10.0
RENEW_SECONDS = 2.0  # a send that waits its turn keeps its lease alive
IDLE_SECONDS = 60.0  # then a connection is closed
_TICK_SECONDS = 0.25  # how often those limits are looked at


class _Offer(NamedTuple):
    """What a send had computed between two steps.

    The thread holds no page, so the loop may take them back at any time. But it gives the table new `pages` before
    anything is written to them. So a copy is good if the table still has these after it was made.
    """

    tokens: int
    pages: Sequence[int]
    state: int


class SendJob(Job):
    """It joins the scheduler only once the receiver has welcomed it, so a refused one computes nothing."""

    def __init__(self, peer: Peer, command: RemoteSend, variant: Variant, label: str, state_bytes: int) -> None:
        super().__init__(peer, command.id, command.tokens, variant, command.cache_salt)
        self.label = label  # unlike `id`, unique over all front ends
        self.lease = command.lease
        self.token_hash = hash_tokens(command.tokens, command.cache_salt)
        self.sent = min(max(command.begin, command.lease.begin), self.target)
        self.state_left = state_bytes if self.sent < self.target else 0
        self.scheduled = False
        self.offer = _Offer(0, self.table.pages, -1)
        # From here on, and `sent` and `state_left` too, only the thread writes.
        self.reply: Done | Failed | None = None
        self.welcomed = False
        self.unanswered = 0
        self.posted_at = self.heard_at = 0.0


@dataclass(eq=False)
class _Channel:
    connection: Connection[Done | Failed]
    used_at: float
    sends: dict[str, SendJob] = field(default_factory=dict)
    unanswered: int = 0


class Sender:
    """The step loop's side."""

    def __init__(self, transport: Transport, folder: Path, jobs: Jobs, runner: Runner) -> None:
        self.alarm = Alarm()  # rings when `poll` has something to do
        self._folder, self._jobs, self._cache = folder, jobs, runner.cache
        self._sends: list[SendJob] = []
        self._labels = itertools.count()
        self._courier = _Courier(transport, jobs, runner, self.alarm)
        self._thread = Background("kv-sender", self._courier.turn)

    @property
    def sent_tokens(self) -> int:
        return self._courier.sent_tokens

    @property
    def active(self) -> bool:
        return bool(self._sends)

    def start(self, peer: Peer, command: RemoteSend) -> None:
        """Raises before anything is registered."""
        lease, end = command.lease, len(command.tokens)
        variant = self._jobs.variants.find(command.adapter)
        if lease.fingerprint != variant.fingerprint:
            raise Conflict(f"the receiver has fingerprint {lease.fingerprint}, and the sender {variant.fingerprint}")
        if not 0 <= command.begin <= end <= lease.end:
            raise InvalidRequest(f"the range [{command.begin}, {end}) does not fit a lease that ends at {lease.end}")
        address = self._address(lease)
        send = SendJob(peer, command, variant, str(next(self._labels)), self._cache.state_bytes)
        self._jobs.register(send)
        self._sends.append(send)
        self._courier.arrivals.append((address, send))
        self._thread.alarm.ring()

    def poll(self) -> None:
        """Between two steps."""
        self.alarm.clear()
        self._thread.check()
        for send in self._sends:
            if not send.live:
                continue  # its table is empty, and the thread, which may still be copying, would take an offer of it
            if send.reply:
                self._jobs.end(send, send.reply)
            elif send.welcomed and not send.scheduled:
                send.scheduled = True
                if send.sent < send.target:
                    self._jobs.scheduler.add(send)
            elif send.computed != send.offer.tokens or (send.computed and send.offer.pages is not send.table.pages):
                send.offer = _Offer(send.computed, send.table.pages, send.table.state)
                self._thread.alarm.ring()
        self._sends = [send for send in self._sends if send.live]

    def close(self) -> None:
        self._thread.stop()
        self._courier.close()
        self.alarm.close()

    def _address(self, lease: KvLease) -> str:
        """An engine of this command and host is reached through the command's folder, and any other over TCP."""
        paths = [Path(address.removeprefix("ipc://")) for address in lease.addresses]
        near = [f"ipc://{path}" for path in paths if path.parent == self._folder and path.exists()]
        far = [address for address in lease.addresses if address.startswith("tcp://")]
        if not near and not far:
            raise Unavailable("the receiver takes no KV from other servers; give both the same BATON_CLUSTER_KEY")
        return (near or far)[0]


class _Courier:
    """The thread's side. It owns the connections, and changes nothing of the scheduler's or the pool's."""

    def __init__(self, transport: Transport, jobs: Jobs, runner: Runner, news: Alarm) -> None:
        self.arrivals: deque[tuple[str, SendJob]] = deque()
        self.sent_tokens = 0
        self._transport, self._scheduler, self._cache, self._news = transport, jobs.scheduler, runner.cache, news
        self._chunk_tokens = max(CHUNK_BYTES // max(self._cache.token_bytes, 1), 1)
        self._channels: dict[str, _Channel] = {}

    def turn(self, alarm: Alarm) -> None:
        arrived = [self.arrivals.popleft() for _ in range(len(self.arrivals))]
        self._serve_all()  # first, since a connection to a receiver's previous process must not fail a new send
        for address, send in arrived:
            self._enter(address, send)
        if not arrived:
            connections = [channel.connection for channel in self._channels.values()]
            wait([alarm, *connections], _TICK_SECONDS if connections else None)

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].connection.close()

    def _enter(self, address: str, send: SendJob) -> None:
        if address not in self._channels:
            try:
                connection = self._transport.connect(address, Done | Failed, CONNECT_SECONDS)
            except SetupError as error:
                self._fail(send, f"the KV cannot reach its receiver: {error.message}")
                return
            self._channels[address] = _Channel(connection, time.monotonic())
        self._channels[address].sends[send.label] = send

    def _end(self, send: SendJob, reply: Done | Failed) -> None:
        send.reply = send.reply or reply
        self._news.ring()

    def _fail(self, send: SendJob, reason: str) -> None:
        self._end(send, Failed(send.id, Unavailable(reason).to_problem()))

    def _serve_all(self) -> None:
        now = time.monotonic()
        for address, channel in list(self._channels.items()):
            try:
                self._serve(channel, now)
            except PeerLost as error:
                for send in channel.sends.values():
                    self._fail(send, f"the KV did not reach its receiver: {error.message}")
                self._channels.pop(address).connection.close()
            else:
                if channel.sends:
                    channel.used_at = now
                elif now - channel.used_at > IDLE_SECONDS:
                    self._channels.pop(address).connection.close()

    def _serve(self, channel: _Channel, now: float) -> None:
        for answer in channel.connection.receive(0):
            channel.unanswered -= 1
            if (send := channel.sends.get(answer.id)) is None:
                continue
            send.unanswered, send.heard_at = send.unanswered - 1, now
            if isinstance(answer, Failed):
                self._end(send, Failed(send.id, answer.problem))
            elif not send.welcomed:
                send.welcomed = True
                self._news.ring()
        for send in list(channel.sends.values()):
            if send.live and not send.reply:
                self._advance(channel, send, now)
            else:
                del channel.sends[send.label]

    def _advance(self, channel: _Channel, send: SendJob, now: float) -> None:
        if send.unanswered and now - send.heard_at > SILENCE_SECONDS:
            raise PeerLost(f"{channel.connection.address} has not answered for {SILENCE_SECONDS:g} s")
        while channel.unanswered < WINDOW_CHUNKS and (offer := send.offer).pages is send.table.pages:
            if send.sent < offer.tokens:
                self._post_rows(channel, send, offer, now)
            elif send.state_left and offer.tokens == send.target:
                self._post_state(channel, send, offer, now)
            else:
                break
        if send.unanswered:
            return
        if send.welcomed and send.sent == send.target and not send.state_left:
            self._end(send, Done(send.id))
        elif not send.welcomed or (now - send.posted_at > RENEW_SECONDS and self._scheduler.running):
            # With nothing running, leases hold the pages. Two engines must not renew each other's for ever.
            self._post(channel, send, send.sent, self._cache.read([], 0, 0), now)

    def _post_rows(self, channel: _Channel, send: SendJob, offer: _Offer, now: float) -> None:
        begin, end = send.sent, min(offer.tokens, send.sent + self._chunk_tokens)
        if end < offer.tokens and end - end % PAGE_TOKENS > begin:
            end -= end % PAGE_TOKENS  # whole pages are the quickest to copy
        pages, skipped = offer.pages[begin // PAGE_TOKENS : pages_for(end)], begin - begin % PAGE_TOKENS
        rows = self._cache.read(pages, begin - skipped, end - skipped)
        if offer.pages is send.table.pages:
            self.sent_tokens += end - begin
            self._post(channel, send, begin, rows, now)
            send.sent = end

    def _post_state(self, channel: _Channel, send: SendJob, offer: _Offer, now: float) -> None:
        begin = self._cache.state_bytes - send.state_left
        piece = self._cache.read_state(offer.state, begin, begin + min(send.state_left, CHUNK_BYTES))
        if offer.pages is send.table.pages:
            self._post(channel, send, begin, piece, now)
            send.state_left -= len(piece)

    def _post(self, channel: _Channel, send: SendJob, begin: int, data: Bytes, now: float) -> None:
        proof = send.lease.name, send.lease.secret, send.lease.fingerprint, send.token_hash
        channel.connection.post([Chunk(send.label, *proof, begin, send.target, data)])
        channel.unanswered += 1
        if not send.unanswered:
            send.heard_at = now
        send.unanswered, send.posted_at = send.unanswered + 1, now
