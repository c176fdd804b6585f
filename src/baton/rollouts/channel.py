"""Numbered calls over one connection to the ledger or a unit."""

from collections.abc import Callable
from itertools import count
from operator import itemgetter
from typing import Self, TypeVar

from baton.rollouts import messages as m
from baton.rollouts.errors import RowsError
from baton.wire import PeerLost, Transport
from baton.wire.calls import Caller

R = TypeVar("R", bound=m.QueueMessage)


class QueueChannel:
    def __init__(self, on_lost: Callable[[PeerLost], object] = lambda error: None) -> None:
        self.grant: m.Grant | None = None
        self._numbers = count(1)
        self._caller = Caller[tuple[int, m.QueueReply]](itemgetter(0), self._give_back, on_lost)

    @property
    def lost(self) -> PeerLost | None:
        return self._caller.lost

    async def open(self, transport: Transport, address: str, timeout: float) -> Self:
        await self._caller.open(transport, address, tuple[int, m.QueueReply], timeout)
        return self

    async def call(self, request: m.QueueMessage, expected: type[R]) -> R:
        number = next(self._numbers)
        cancel = (number, m.StopWaiting()) if isinstance(request, m.Reserve | m.Restore | m.Take) else None
        _, reply = await self._caller.call(number, (number, request), cancel)
        if isinstance(reply, m.Declined):
            error = reply.problem.to_error()
            if isinstance(error, RowsError):
                error.rows = reply.rows
            raise error
        self._keep_grant(reply)
        assert isinstance(reply, expected)
        return reply

    def release(self, hold: int) -> None:
        """Without waiting for the answer, so that it also works while a call is being cancelled."""
        self._caller.connection.post([(0, m.ReleaseHold(hold))])

    def close(self) -> None:
        self._caller.close()

    def _keep_grant(self, reply: m.QueueReply) -> None:
        if isinstance(reply, m.RowsStored) and reply.grant:
            self.grant = reply.grant

    def _give_back(self, item: tuple[int, m.QueueReply]) -> None:
        """A lease or reservation that was granted to a cancelled call goes straight back."""
        self._keep_grant(item[1])
        if (hold := getattr(item[1], "hold", None)) is not None:
            self.release(hold)
