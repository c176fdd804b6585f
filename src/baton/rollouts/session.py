"""A client's operations, written once. `client` runs them on a thread of its own, for blocking and async callers."""

import asyncio
import operator
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from baton.request.errors import Conflict, InvalidRequest, NotFound, Unavailable
from baton.rollouts import columns, snapshot
from baton.rollouts import messages as m
from baton.rollouts.batch import Batch
from baton.rollouts.errors import LeaseLost, NotStored, RowsLost
from baton.rollouts.link import LedgerLink
from baton.rollouts.retries import Retries
from baton.rollouts.units import UnitLost, Units
from baton.wire import create_transport

R = TypeVar("R", bound=m.QueueMessage)

_SMALL_BYTES = 1 << 20  # a larger put is spread over the units


class QueueSession:
    def __init__(self, address: str, key: str | None, encrypt: bool) -> None:
        transport = create_transport(key=key, encrypt=encrypt)
        self._ledger, self._units = LedgerLink(transport, address), Units(transport, address)

    async def connect(self, timeout: float) -> None:
        await self._ledger.connect(timeout)

    async def close(self) -> None:
        """Leases that are still held go back to their tasks."""
        self._units.close()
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
        return await self._put(data, m.Reserve(partition, [], _numbers(rows), _names(keys), None, token, timeout))

    async def put_with_note(self, partition: str, data: Mapping[str, Any], token: str, note: str) -> None:
        await self._put(data, m.Reserve(partition, [], token=token, note=note))

    async def _put(self, data: Mapping[str, Any], request: m.Reserve) -> list[int]:
        packed = columns.pack(data)
        described = [column for column, _ in packed]
        labelled = request.rows is None and any(column.field == "group" for column in described)
        groups = columns.labels(data["group"]) if labelled else None
        request = _checked(msgspec.structs.replace(request, columns=described, groups=groups))
        retries = Retries(request.timeout)
        while True:
            try:
                return await self._try_put(request, [data for _, data in packed])
            except (NotStored, UnitLost, Conflict) as error:
                if isinstance(error, Conflict) and request.token is None:  # only a token tells whether it was stored
                    raise
                await retries.after(error, self._ledger.durable)

    async def _try_put(self, request: m.Reserve, data: list[m.Bytes]) -> list[int]:
        granted = self._use_grant(request)
        reserved = granted or await self._ledger.call(request, m.QueueMessage)
        if isinstance(reserved, m.RowsStored):
            return reserved.rows
        assert isinstance(reserved, m.RoomReserved)
        try:
            await self._units.write((at, data[at.column][at.begin : at.end]) for at in reserved.placements)
            return (await self._ledger.call(m.Commit(reserved.hold, request if granted else None), m.RowsStored)).rows
        except BaseException:
            self.abandon(reserved.hold)
            raise

    async def take(self, request: m.Take, fetch: bool, holds: list[int]) -> Batch:
        """The lease's number goes into `holds` at once, so that a caller that is interrupted can give it back."""
        located = await self._ledger.call(_checked(request), m.Located)
        assert located.hold is not None
        holds.append(located.hold)
        self._ledger.leases.add(located.hold)
        if fetch:
            return await self._fetch(request.partition, located)
        return Batch(request.partition, located.rows, located.keys, list(located.runs), {})

    async def settle(self, hold: int, partition: str, rows: list[int], consumed: bool) -> None:
        if not consumed:
            self._ledger.leases.discard(hold)
            if channel := self._ledger.channel:  # otherwise the lease ends by itself
                await asyncio.gather(channel.call(m.ReleaseHold(hold), m.Confirmed), return_exceptions=True)
            return
        try:
            await self._ledger.call(m.Acknowledge(hold), m.Confirmed)
        except LeaseLost as error:
            raise LeaseLost.about(partition, rows, error.message) from None
        except Unavailable as error:
            raise RowsLost.about(partition, rows, f"not acknowledged: {error.message}") from error
        finally:
            self._ledger.leases.discard(hold)

    def abandon(self, hold: int) -> None:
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
        return await self._fetch(partition, await self._ledger.call(request, m.Located))

    async def clear(
        self, partition: str, rows: Iterable[int] | None = None, *, keys: Iterable[str] | None = None
    ) -> None:
        """Free these rows, or the whole partition with its tasks and tokens. What is not there is ignored."""
        await self._ledger.call(_checked(m.Clear(partition, _numbers(rows), _names(keys))), m.Confirmed)

    async def status(self) -> dict[str, Any]:
        """Bytes held, and for each partition its rows, ready cells, lost rows and tasks."""
        status = await self._ledger.call(m.GetQueueStatus(), m.QueueStatus)
        return {name: msgspec.to_builtins(value) for name, value in msgspec.structs.asdict(status).items()}

    async def tokens(self, partition: str) -> set[str]:
        """The tokens of the partition's puts, also of those whose rows have been cleared."""
        return set(await self.notes(partition))

    async def notes(self, partition: str) -> dict[str, str | None]:
        """By token."""
        return (await self._ledger.call(_checked(m.ListTokens(partition)), m.PutTokens)).tokens

    async def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole queue, as it is at one moment, to a file on this machine. Others need not stop."""
        retries = Retries()
        while True:
            pinned = await self._ledger.call(m.Pin(), m.Pinned)
            try:
                return await snapshot.write(Path(path), pinned, self._units)
            except (RowsLost, NotFound) as error:  # a unit is down, or the pin ended with the ledger
                if not self._ledger.durable:
                    raise
                await retries.after(error, durable=True)
            finally:
                self.abandon(pinned.hold)

    async def load(self, path: str | os.PathLike[str]) -> None:
        """Add a snapshot's partitions, all or none. The queue must have none of the same name."""
        retries = Retries(timeout=0)
        while True:
            try:
                return await self._try_load(Path(path))
            except (NotStored, UnitLost) as error:
                await retries.after(error, self._ledger.durable)

    async def _try_load(self, path: Path) -> None:
        with snapshot.SnapshotReader(path) as reader:
            await self.status()  # which waits until the room of earlier clears is free
            reserved = await self._ledger.call(reader.restore, m.RoomReserved)
            try:
                await reader.send(reserved.placements, self._units)
                await self._ledger.call(m.Commit(reserved.hold), m.RowsStored)
            finally:
                self.abandon(reserved.hold)

    def _use_grant(self, put: m.Reserve) -> m.RoomReserved | None:
        if (
            not (channel := self._ledger.channel)
            or not (grant := channel.grant)
            or not 0 < len(put.columns) <= grant.blocks
        ):
            return None
        sizes = [sum(column.sizes) for column in put.columns]
        if not 0 < sum(sizes) <= _SMALL_BYTES:
            return None
        channel.grant = None
        places = [m.Placement(at, 0, size, grant.unit, grant.first_block + at) for at, size in enumerate(sizes)]
        return m.RoomReserved(grant.hold, places)

    async def _fetch(self, partition: str, located: m.Located) -> Batch:
        retries = Retries()
        while True:
            try:
                buffers = await self._units.read(list(located.runs.values()))
                break
            except (NotFound, UnitLost) as error:
                if waits := self._ledger.durable and isinstance(error, UnitLost):
                    await retries.after(RowsLost.about(partition, _rows_hit(located, error), error.message), True)
                # Cleared, put again or lost since they were located: the ledger knows which.
                again = await self._ledger.call(m.Locate(partition, located.rows, None, list(located.runs)), m.Located)
                if again.runs == located.runs and not waits:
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
