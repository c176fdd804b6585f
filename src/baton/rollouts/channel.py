"""Numbered calls over one connection to the ledger or a unit."""

import asyncio
from itertools import count
from typing import Any, TypeVar

from baton.rollouts.errors import RowsError
from baton.rollouts.messages import (
    Declined,
    Grant,
    QueueMessage,
    QueueReply,
    ReleaseHold,
    Reserve,
    RowsStored,
    StopWaiting,
    Take,
)
from baton.wire import AsyncConnection, PeerLost, Transport

R = TypeVar("R", bound=QueueMessage)


class QueueChannel:
    _connection: AsyncConnection[Any]

    def __init__(self) -> None:
        self.lost: PeerLost | None = None
        self.grant: Grant | None = None
        self._numbers = count(1)
        self._calls: dict[int, asyncio.Future[Any]] = {}

    @classmethod
    async def open(cls, transport: Transport, address: str, timeout: float) -> "QueueChannel":
        self = cls()
        self._connection = await transport.open(address, tuple[int, QueueReply], self._on_items, self._on_lost, timeout)
        return self

    async def call(self, request: QueueMessage, expected: type[R]) -> R:
        if self.lost:
            raise PeerLost(self.lost.message)
        number, future = next(self._numbers), asyncio.get_running_loop().create_future()
        self._connection.post([(number, request)])
        self._calls[number] = future
        try:
            reply = await future
        except asyncio.CancelledError:
            if not future.cancelled():
                self._give_back(future.result())
            elif isinstance(request, Reserve | Take):
                self._connection.post([(number, StopWaiting())])
            raise
        if isinstance(reply, PeerLost):
            raise PeerLost(reply.message)
        if isinstance(reply, Declined):
            error = reply.problem.to_error()
            if isinstance(error, RowsError):
                error.rows = reply.rows
            raise error
        assert isinstance(reply, expected)
        return reply

    def release(self, hold: int) -> None:
        """Without waiting for the answer, so that it also works while a call is being cancelled."""
        self._connection.post([(0, ReleaseHold(hold))])

    def close(self) -> None:
        self._connection.close()
        self._on_lost(PeerLost("the queue was closed"))

    def _give_back(self, reply: object) -> None:
        """A lease or reservation that was granted to a cancelled call goes straight back."""
        if (hold := getattr(reply, "hold", None)) is not None:
            self.release(hold)

    def _on_items(self, items: list[tuple[int, QueueReply]]) -> None:
        for number, reply in items:
            if isinstance(reply, RowsStored) and reply.grant:
                self.grant = reply.grant
            future = self._calls.pop(number, None)
            if future is None or future.cancelled():
                self._give_back(reply)
            else:
                future.set_result(reply)

    def _on_lost(self, error: PeerLost) -> None:
        self.lost, self.grant = self.lost or error, None
        calls, self._calls = self._calls, {}
        for future in calls.values():
            if not future.done():
                future.set_result(error)
