"""A client's line to the ledger, which outlasts broken connections and a durable ledger's restarts."""

import asyncio
import secrets
import time
from typing import TypeVar

from baton.request.errors import InvalidRequest, Unavailable
from baton.rollouts import messages as m
from baton.rollouts.channel import QueueChannel
from baton.rollouts.errors import RowsLost
from baton.rollouts.retries import RESTART_SECONDS
from baton.wire import PeerLost, Transport

R = TypeVar("R", bound=m.QueueMessage)

_RECONNECT_SECONDS = 3
_ATTEMPTS = 3
_DURABLE_ATTEMPTS = 100  # a take may wait through many restarts


class LedgerLink:
    """Reconnects by itself, but only to the queue that it first met: to any other, its row numbers mean nothing."""

    def __init__(self, transport: Transport, address: str) -> None:
        self.durable = False
        self.leases: set[int] = set()  # claimed again from a ledger that has restarted
        self._transport, self._address = transport, address
        self._name = secrets.token_bytes(16)
        self._channel: QueueChannel | None = None
        self._connecting: asyncio.Task[QueueChannel] | None = None
        self._epoch: int | None = None
        self._mark = 0
        self._closed = False

    @property
    def channel(self) -> QueueChannel | None:
        """If it is connected."""
        return None if self._channel is None or self._channel.lost else self._channel

    async def connect(self, timeout: float = _RECONNECT_SECONDS) -> QueueChannel:
        if self._closed:
            raise InvalidRequest("the queue is closed")
        return self.channel or await asyncio.shield(self._start_connecting(timeout))

    async def call(self, request: m.QueueMessage, expected: type[R]) -> R:
        """Any request can be repeated: holds end with their connection, and the ledger remembers how they ended."""
        failures = 0
        while True:
            try:
                channel = await self.connect()
            except Unavailable as error:
                if isinstance(request, m.Reserve | m.Locate | m.Clear) and request.rows:
                    raise RowsLost.about(request.partition, request.rows, error.message) from error
                raise
            try:
                reply = await channel.call(request, expected)
            except PeerLost:
                if (failures := failures + 1) >= (_DURABLE_ATTEMPTS if self.durable else _ATTEMPTS):
                    raise
            else:
                self._mark = max(self._mark, getattr(reply, "mark", 0))
                return reply

    def release(self, hold: int) -> None:
        self.leases.discard(hold)
        if channel := self.channel:
            channel.release(hold)

    def close(self) -> None:
        self._closed = True
        if self._channel:
            self._channel.close()

    def _start_connecting(self, timeout: float) -> asyncio.Task[QueueChannel]:
        if self._connecting is None or self._connecting.done():  # concurrent calls share one attempt
            self._connecting = asyncio.create_task(self._open(timeout))
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())  # if none awaits it
        return self._connecting

    def _on_lost(self, error: PeerLost) -> None:
        if self.durable and self.leases:  # their holder may be busy for longer than the ledger waits for it
            self._start_connecting(_RECONNECT_SECONDS)

    async def _open(self, timeout: float) -> QueueChannel:
        give_up_at = time.monotonic() + (RESTART_SECONDS if self.durable else 0)
        while True:
            try:
                return await self._greet(
                    await QueueChannel(self._on_lost).open(self._transport, self._address, timeout)
                )
            except PeerLost as error:
                if self._closed or time.monotonic() >= give_up_at:
                    raise PeerLost(f"the queue's ledger is out of reach: {error.message}") from error
            await asyncio.sleep(0.05)

    async def _greet(self, channel: QueueChannel) -> QueueChannel:
        claimed = list(self.leases)
        try:
            greeted = await channel.call(m.Greet(self._name, claimed, self._epoch, self._mark), m.Greeted)
        except PeerLost:
            raise
        except Unavailable as error:
            channel.close()
            raise Unavailable(f"the queue at {self._address} {error.message}; connect again") from None
        for hold in set(claimed) - self.leases:  # given up meanwhile
            channel.release(hold)
        if self._closed:
            channel.close()
        self._channel, self._epoch, self.durable = channel, greeted.epoch, greeted.durable
        return channel
