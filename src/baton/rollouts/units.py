"""A client's traffic with the storage units."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator

from baton.rollouts.channel import QueueChannel
from baton.rollouts.heap import Buffers
from baton.rollouts.messages import AWAY, Bytes, CellRun, Confirmed, Piece, Placement, ReadSpans, SpanData, WritePieces
from baton.rollouts.together import gather_or_cancel
from baton.wire import PeerLost, Transport

_MESSAGE_BYTES = 4 << 20  # measured: smaller messages cost more Python, and much larger ones leave the cache
_WINDOW = 3  # messages under way to one unit, for one put or get
_MOST_UNDER_WAY = 12  # for all of them together: this keeps a unit's replies within its backlog limit
_CONNECT_SECONDS = 3


class UnitLost(PeerLost):
    code = "unit_lost"
    unit = ""


class Units:
    def __init__(self, transport: Transport, ledger: str) -> None:
        self._transport = transport
        self._ledger_host = ledger.rpartition(":")[0]
        self._channels: dict[str, QueueChannel] = {}
        self._opening: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._room = asyncio.Semaphore(_MOST_UNDER_WAY)
        self._buffers = Buffers()

    async def write(self, placed: Iterable[tuple[Placement, Bytes]]) -> None:
        await self._move(((place.unit, (place.block, 0, data)) for place, data in placed), _write)

    async def read(self, columns: list[list[CellRun]]) -> list[Bytes]:
        """Each list of runs, end to end in a new buffer."""
        buffers, pieces = [], []
        for runs in columns:
            sizes = [sum(run.column.sizes) for run in runs]
            buffer, at = self._buffers.get(sum(sizes)), 0
            for run, size in zip(runs, sizes, strict=True):
                pieces.append((run.unit, (run.block, run.begin, buffer[at : at + size])))
                at += size
            buffers.append(buffer)
        await self._move(pieces, _read)
        return buffers

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    async def _move(
        self, pieces: Iterable[tuple[str, Piece]], send: Callable[[QueueChannel, list[Piece]], Awaitable[None]]
    ) -> None:
        async def work(unit: str, messages: Iterator[list[Piece]]) -> None:
            try:
                channel = await self._channel(unit)
                for message in messages:
                    async with self._room:
                        await send(channel, message)
            except PeerLost as error:
                lost = UnitLost(f"a storage unit is out of reach: {error.message}")
                lost.unit = unit
                raise lost from error

        by_unit = defaultdict(list)
        for unit, piece in pieces:
            by_unit[unit].append(piece)
        jobs = []
        for unit, own in by_unit.items():
            messages = _messages(own)
            jobs += [(unit, iter(messages))] * min(_WINDOW, len(messages))  # they share one iterator
        if len(jobs) == 1:
            await work(*jobs[0])
            return
        await gather_or_cancel(work(*job) for job in jobs)

    async def _channel(self, unit: str) -> QueueChannel:
        if unit == AWAY:
            raise PeerLost("it has not come back since its restart")
        async with self._opening[unit]:
            if unit not in self._channels or self._channels[unit].lost:
                host, _, port = unit.rpartition(":")
                # A unit that listens on every interface runs beside the ledger.
                address = f"{self._ledger_host}:{port}" if host in ("tcp://0.0.0.0", "tcp://[::]") else unit
                self._channels[unit] = await QueueChannel().open(self._transport, address, _CONNECT_SECONDS)
        return self._channels[unit]


def _messages(pieces: list[Piece]) -> list[list[Piece]]:
    messages: list[list[Piece]] = []
    room = 0
    for block, begin, memory in pieces:
        for at in range(0, len(memory), _MESSAGE_BYTES):
            part = memory[at : at + _MESSAGE_BYTES]
            if len(part) > room:
                messages.append([])
                room = _MESSAGE_BYTES
            messages[-1].append((block, begin + at, part))
            room -= len(part)
    return messages


async def _write(channel: QueueChannel, pieces: list[Piece]) -> None:
    await channel.call(WritePieces(pieces), Confirmed)


async def _read(channel: QueueChannel, pieces: list[Piece]) -> None:
    reply = await channel.call(
        ReadSpans([(block, begin, begin + len(memory)) for block, begin, memory in pieces]), SpanData
    )
    arrived = iter(reply.pieces)
    for _, _, memory in pieces:
        at = 0
        while at < len(memory):
            data = next(arrived)
            memory[at : at + len(data)] = data
            at += len(data)
