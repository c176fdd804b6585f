"""A client's operations, written once. `client` runs them on a thread of its own, for blocking and async callers."""

import asyncio
import operator
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from baton.request.errors import InvalidRequest, NotFound, Unavailable
from baton.rollouts import columns, snapshot
from baton.rollouts import messages as m
from baton.rollouts.batch import Batch
from baton.rollouts.channel import QueueChannel
from baton.rollouts.errors import LeaseLost, NotStored, RowsLost
from baton.rollouts.units import UnitLost, Units
from baton.wire import PeerLost, create_transport

R = TypeVar("R", bound=m.QueueMessage)

_ATTEMPTS = 3
_SMALL_BYTES = 1 << 20  # a larger put is spread over the units
_RECONNECT_SECONDS = 3


class QueueSession:
    """Reconnects by itself, but only to the ledger that it first met: to any other, its row numbers mean nothing."""

    def __init__(self, address: str, key: str | None, encrypt: bool) -> None:
        self.address = address
        self._transport = create_transport(key=key, encrypt=encrypt)
        self._units = Units(self._transport, address)
        self._ledger: QueueChannel | None = None
        self._connecting: asyncio.Task[QueueChannel] | None = None
        self._epoch: int | None = None
        self._closed = False

    async def connect(self, timeout: float = _RECONNECT_SECONDS) -> QueueChannel:
        if self._closed:
            raise InvalidRequest("the queue is closed")
        if self._ledger and not self._ledger.lost:
            return self._ledger
        if self._connecting is None or self._connecting.done():  # concurrent calls share one attempt
            self._connecting = asyncio.create_task(self._open(timeout))
        return await asyncio.shield(self._connecting)

    async def _open(self, timeout: float) -> QueueChannel:
        try:
            ledger = await QueueChannel.open(self._transport, self.address, timeout)
            epoch = (await ledger.call(m.Greet(), m.Greeted)).epoch
        except PeerLost as error:
            raise PeerLost(f"the queue's ledger is out of reach: {error.message}") from error
        if self._epoch not in (None, epoch):
            ledger.close()
            raise Unavailable(f"the queue at {self.address} was restarted, without its rows; connect again")
        if self._closed:
            ledger.close()
        self._ledger, self._epoch = ledger, epoch
        return ledger

    async def close(self) -> None:
        """Leases that are still held go back to their tasks."""
        self._closed = True
        self._units.close()
        if self._ledger:
            self._ledger.close()

    async def put(
        self,
        partition: str,
        data: Mapping[str, Any],
        *,
        rows: Iterable[int] | None = None,
        keys: Iterable[str] | None = None,
        token: str | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """Store new rows, or fields of the rows named, all or nothing. Returns the rows' numbers.

        A key that is new makes a row. A put whose `token` the partition has seen stores nothing, and returns the
        first one's rows. `timeout` bounds the wait for room.
        """
        packed = columns.pack(data)
        described = [column for column, _ in packed]
        labelled = rows is None and any(column.field == "group" for column in described)
        groups = columns.labels(data["group"]) if labelled else None
        request = _checked(m.Reserve(partition, described, _numbers(rows), _names(keys), groups, token, timeout))
        attempts = _ATTEMPTS
        while True:
            granted = self._use_grant(request)
            reserved = granted or await self._call(request, m.QueueMessage)
            if isinstance(reserved, m.RowsStored):
                return reserved.rows
            assert isinstance(reserved, m.RoomReserved)
            try:
                await self._units.write((at, packed[at.column][1][at.begin : at.end]) for at in reserved.placements)
                return (await self._call(m.Commit(reserved.hold, request if granted else None), m.RowsStored)).rows
            except BaseException as error:
                self.abandon(reserved.hold)
                if not isinstance(error, NotStored | UnitLost) or not (attempts := attempts - 1):
                    raise

    async def take(self, request: m.Take, fetch: bool, holds: list[int]) -> Batch:
        """The lease's number goes into `holds` at once, so that a caller that is interrupted can give it back."""
        located = await self._call(_checked(request), m.Located)
        assert located.hold is not None
        holds.append(located.hold)
        if fetch:
            return await self._fetch(request.partition, located)
        return Batch(request.partition, located.rows, located.keys, list(located.runs), {})

    async def settle(self, hold: int, partition: str, rows: list[int], consumed: bool) -> None:
        if not consumed:
            if self._ledger and not self._ledger.lost:  # otherwise the lease has ended already
                await asyncio.gather(self._ledger.call(m.ReleaseHold(hold), m.Confirmed), return_exceptions=True)
            return
        try:
            await self._call(m.Acknowledge(hold), m.Confirmed)
        except LeaseLost as error:
            raise LeaseLost.about(partition, rows, error.message) from None
        except Unavailable as error:
            raise RowsLost.about(partition, rows, f"not acknowledged: {error.message}") from error

    def abandon(self, hold: int) -> None:
        if self._ledger:
            self._ledger.release(hold)

    async def get(
        self,
        partition: str,
        rows: Iterable[int] | None = None,
        fields: Iterable[str] | None = None,
        *,
        keys: Iterable[str] | None = None,
    ) -> Batch:
        """Read rows, by number or by key, without consuming them. By default all rows, and the fields that all have."""
        if rows is not None and keys is not None:
            raise InvalidRequest("name rows by number or by key, not both", "keys")
        request = _checked(m.Locate(partition, _numbers(rows), _names(keys), _names(fields, "fields")))
        return await self._fetch(partition, await self._call(request, m.Located))

    async def clear(
        self, partition: str, rows: Iterable[int] | None = None, *, keys: Iterable[str] | None = None
    ) -> None:
        """Free these rows, or the whole partition with its tasks and tokens. What is not there is ignored."""
        await self._call(_checked(m.Clear(partition, _numbers(rows), _names(keys))), m.Confirmed)

    async def status(self) -> dict[str, Any]:
        """Bytes held, and for each partition its rows, ready cells, lost rows and tasks."""
        status = await self._call(m.GetQueueStatus(), m.QueueStatus)
        return {name: msgspec.to_builtins(value) for name, value in msgspec.structs.asdict(status).items()}

    async def tokens(self, partition: str) -> set[str]:
        """The tokens of the partition's puts, also of those whose rows have been cleared."""
        return set((await self._call(_checked(m.ListTokens(partition)), m.PutTokens)).tokens)

    async def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole queue, as it is at one moment, to a file on this machine. Others need not stop."""
        pinned = await self._call(m.Pin(), m.Pinned)
        try:
            await snapshot.write(Path(path), pinned, self._units)
        finally:
            self.abandon(pinned.hold)

    async def load(self, path: str | os.PathLike[str]) -> None:
        """Add a snapshot's partitions, all or none. The queue must have none of the same name."""
        with snapshot.SnapshotReader(Path(path)) as reader:
            await self.status()  # which waits until the room of earlier clears is free
            reserved = await self._call(reader.restore, m.RoomReserved)
            try:
                await reader.send(reserved.placements, self._units)
                await self._call(m.Commit(reserved.hold), m.RowsStored)
            finally:
                self.abandon(reserved.hold)

    def _use_grant(self, put: m.Reserve) -> m.RoomReserved | None:
        if not self._ledger or not (grant := self._ledger.grant) or not 0 < len(put.columns) <= grant.blocks:
            return None
        sizes = [sum(column.sizes) for column in put.columns]
        if not 0 < sum(sizes) <= _SMALL_BYTES:
            return None
        self._ledger.grant = None
        places = [m.Placement(at, 0, size, grant.unit, grant.first_block + at) for at, size in enumerate(sizes)]
        return m.RoomReserved(grant.hold, places)

    async def _call(self, request: m.QueueMessage, expected: type[R]) -> R:
        """Any request can be repeated: holds end with their connection, and the ledger remembers how they ended."""
        attempts = _ATTEMPTS
        while True:
            try:
                ledger = await self.connect()
            except Unavailable as error:
                if isinstance(request, m.Reserve | m.Locate | m.Clear) and request.rows:
                    raise RowsLost.about(request.partition, request.rows, error.message) from error
                raise
            try:
                return await ledger.call(request, expected)
            except PeerLost:
                if not (attempts := attempts - 1):
                    raise

    async def _fetch(self, partition: str, located: m.Located) -> Batch:
        while True:
            try:
                buffers = await self._units.read(list(located.runs.values()))
                break
            except (NotFound, UnitLost) as error:
                # Cleared, put again or lost since they were located: the ledger knows which.
                again = await self._call(m.Locate(partition, located.rows, None, list(located.runs)), m.Located)
                if again.runs == located.runs:
                    raise RowsLost.about(partition, _rows_hit(located, error), error.message) from error
                located = again
        described = {field: [run.column for run in runs] for field, runs in located.runs.items()}
        data = {field: columns.unpack(own, raw) for (field, own), raw in zip(described.items(), buffers, strict=True)}
        in_tensordict = {column.layout.in_tensordict for own in described.values() for column in own} == {True}
        return Batch(partition, located.rows, located.keys, list(located.runs), data, in_tensordict)


def _rows_hit(located: m.Located, error: Exception) -> list[int]:
    if not isinstance(error, UnitLost):
        return located.rows
    units = ([run.unit for run in runs for _ in run.column.sizes] for runs in located.runs.values())
    return [row for row, *own in zip(located.rows, *units, strict=True) if error.unit in own]


def _numbers(rows: Iterable[int] | None) -> list[int] | None:
    try:
        return None if rows is None else [operator.index(row) for row in rows]
    except TypeError:
        raise InvalidRequest("`rows` must be a sequence of the row numbers that put returned", "rows") from None


def _names(names: Iterable[str] | None, param: str = "keys") -> list[str] | None:
    if isinstance(names, str):
        raise InvalidRequest(f"`{param}` must be a list of strings, not one string", param)
    return None if names is None else list(names)


def _checked(request: R) -> R:
    """The ledger hangs up on a message of the wrong type, which would end this client's other leases."""
    try:
        checked: R = _DECODER.decode(_ENCODER.encode(request))
    except (msgspec.ValidationError, TypeError, OverflowError, UnicodeError):
        for field in msgspec.structs.fields(request):
            try:
                msgspec.msgpack.decode(_ENCODER.encode(getattr(request, field.name)), type=field.type)
            except (msgspec.ValidationError, TypeError, OverflowError, UnicodeError) as error:
                raise InvalidRequest(f"`{field.name}`: {error}", field.name) from None
        raise
    return checked


def _plain(value: Any) -> object:
    """numpy's and torch's numbers, and views such as `dict.keys()`."""
    return value.tolist() if hasattr(value, "tolist") else list(value)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_plain)
_DECODER: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(m.ClientRequest)
