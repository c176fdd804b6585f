"""Computes a prompt's KV, or finds it cached, and posts each chunk while the next is being computed."""

import itertools
import time
from dataclasses import dataclass, field
from pathlib import Path

from baton.backends.base import Bytes
from baton.engine.handoff.chunk import Chunk, hash_tokens
from baton.engine.jobs import Job, Jobs
from baton.engine.runner import Runner
from baton.engine.variants import Variant
from baton.request.commands import Done, KvLease, RemoteSend
from baton.request.errors import Conflict, InvalidRequest, SetupError, Unavailable
from baton.request.events import Failed
from baton.wire import Connection, Peer, PeerLost, Transport

CHUNK_BYTES = 1 << 20  # ZeroMQ is fastest near this size
WINDOW_CHUNKS = 16  # unanswered by one receiver; it also bounds how long either step loop spends copying
CONNECT_SECONDS = 5.0
SILENCE_SECONDS = 10.0
RENEW_SECONDS = 2.0  # a send that waits its turn keeps its lease alive
IDLE_SECONDS = 60.0  # then a connection is closed


class SendJob(Job):
    """It joins the scheduler only once the receiver has welcomed it, so a refused one computes nothing."""

    def __init__(self, peer: Peer, command: RemoteSend, variant: Variant, label: str, state_bytes: int) -> None:
        super().__init__(peer, command.id, command.tokens, variant, command.cache_salt)
        self.label = label  # unlike `id`, unique over all front ends
        self.lease = command.lease
        self.token_hash = hash_tokens(command.tokens, command.cache_salt)
        self.sent = min(max(command.begin, command.lease.begin), self.target)
        self.state_left = state_bytes if self.sent < self.target else 0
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
    def __init__(self, transport: Transport, folder: Path, jobs: Jobs, runner: Runner) -> None:
        self.sent_tokens = 0
        self._transport, self._folder, self._jobs, self._cache = transport, folder, jobs, runner.cache
        self._chunk_tokens = max(CHUNK_BYTES // max(self._cache.token_bytes, 1), 1)
        self._channels: dict[str, _Channel] = {}
        self._labels = itertools.count()

    @property
    def connections(self) -> list[Connection[Done | Failed]]:
        return [channel.connection for channel in self._channels.values()]

    @property
    def active(self) -> bool:
        return any(channel.sends for channel in self._channels.values())

    def start(self, peer: Peer, command: RemoteSend) -> None:
        """Raises before anything is registered."""
        lease, end = command.lease, len(command.tokens)
        variant = self._jobs.variants.find(command.adapter)
        if lease.fingerprint != variant.fingerprint:
            raise Conflict(f"the receiver has fingerprint {lease.fingerprint}, and the sender {variant.fingerprint}")
        if not 0 <= command.begin <= end <= lease.end:
            raise InvalidRequest(f"the range [{command.begin}, {end}) does not fit a lease that ends at {lease.end}")
        channel = self._channel(lease)
        send = SendJob(peer, command, variant, str(next(self._labels)), self._cache.state_bytes)
        self._jobs.register(send)
        channel.sends[send.label] = send

    def poll(self) -> None:
        now = time.monotonic()
        for address, channel in list(self._channels.items()):
            try:
                self._serve(channel, now)
            except PeerLost as error:
                for send in channel.sends.values():
                    self._jobs.fail(send, Unavailable(f"the KV did not reach its receiver: {error.message}"))
                self._close(address)
            else:
                if channel.sends:
                    channel.used_at = now
                elif now - channel.used_at > IDLE_SECONDS:
                    self._close(address)

    def close(self) -> None:
        for address in list(self._channels):
            self._close(address)

    def _channel(self, lease: KvLease) -> _Channel:
        """An engine of this command and host is reached through the command's folder, and any other over TCP."""
        paths = [Path(address.removeprefix("ipc://")) for address in lease.addresses]
        near = [f"ipc://{path}" for path in paths if path.parent == self._folder and path.exists()]
        far = [address for address in lease.addresses if address.startswith("tcp://")]
        if not near and not far:
            raise Unavailable("the receiver takes no KV from other servers; give both the same BATON_CLUSTER_KEY")
        address = (near or far)[0]
        if address in self._channels:
            self.poll()  # a connection to the receiver's previous process must not fail this send
        if address not in self._channels:
            try:
                connection = self._transport.connect(address, Done | Failed, CONNECT_SECONDS)
            except SetupError as error:
                raise Unavailable(f"the KV cannot reach its receiver: {error.message}") from None
            self._channels[address] = _Channel(connection, time.monotonic())
        return self._channels[address]

    def _close(self, address: str) -> None:
        self._channels.pop(address).connection.close()

    def _serve(self, channel: _Channel, now: float) -> None:
        for answer in channel.connection.receive(0):
            channel.unanswered -= 1
            if (send := channel.sends.get(answer.id)) is None or not send.live:
                continue
            send.unanswered, send.heard_at = send.unanswered - 1, now
            if isinstance(answer, Failed):
                self._jobs.end(send, Failed(send.id, answer.problem))
            elif not send.welcomed:
                send.welcomed = True
                if send.sent < send.target:
                    self._jobs.scheduler.add(send)
        for send in list(channel.sends.values()):
            if send.live:
                self._advance(channel, send, now)
            if not send.live:
                del channel.sends[send.label]

    def _advance(self, channel: _Channel, send: SendJob, now: float) -> None:
        if send.unanswered and now - send.heard_at > SILENCE_SECONDS:
            raise PeerLost(f"{channel.connection.address} has not answered for {SILENCE_SECONDS:g} s")
        while send.sent < send.computed and channel.unanswered < WINDOW_CHUNKS:
            self._post_rows(channel, send, min(send.computed, send.sent + self._chunk_tokens), now)
        while send.state_left and send.sent == send.computed == send.target and channel.unanswered < WINDOW_CHUNKS:
            begin = self._cache.state_bytes - send.state_left
            piece = self._cache.read_state(send.table.state, begin, begin + min(send.state_left, CHUNK_BYTES))
            self._post(channel, send, begin, piece, now)
            send.state_left -= len(piece)
        if send.unanswered:
            return
        if send.welcomed and send.sent == send.target and not send.state_left:
            self._jobs.end(send, Done(send.id))
        elif not send.welcomed or (now - send.posted_at > RENEW_SECONDS and self._jobs.scheduler.running):
            # With nothing running, leases hold the pages. Two engines must not renew each other's for ever.
            self._post_rows(channel, send, send.sent, now)

    def _post_rows(self, channel: _Channel, send: SendJob, end: int, now: float) -> None:
        begin = send.sent if end > send.sent else 0  # one that only asks may hold no pages
        rows = self._cache.read(send.table.pages, begin, begin + end - send.sent)
        self._post(channel, send, send.sent, rows, now)
        self.sent_tokens += end - send.sent
        send.sent = end

    def _post(self, channel: _Channel, send: SendJob, begin: int, data: Bytes, now: float) -> None:
        proof = send.lease.name, send.lease.secret, send.lease.fingerprint, send.token_hash
        channel.connection.post([Chunk(send.label, *proof, begin, send.target, data)])
        channel.unanswered += 1
        if not send.unanswered:
            send.heard_at = now
        send.unanswered, send.posted_at = send.unanswered + 1, now
