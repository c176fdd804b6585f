"""What clients, the ledger and storage units say to each other.

A cell is one field of one row, as bytes. A block is the cells of neighbouring rows of one column of one put, end to
end, on one unit. The ledger knows where every cell lies; a unit knows only blocks and byte offsets.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from baton.request.errors import Problem

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]
Seconds = Annotated[float, Meta(ge=0)]
Label = int | str
ByteSpan = tuple[Count, Count, Count]  # block, first byte, end byte
Bytes = NDArray[np.uint8]
Piece = tuple[int, int, Bytes]  # block, first byte, contents

AWAY = "away"  # in place of the address of a durable unit that is down


class CellLayout(Struct, frozen=True, array_like=True):
    """How to turn cells back into what was put. Cells of "dense" are raw elements; the others are `wire` values."""

    kind: Literal["dense", "objects", "jagged", "nested", "tensordict", "list"]
    template: bytes = b""  # for arrays, the `wire` form of the same array with no rows; for "jagged", a row's form
    in_tensordict: bool = False


class Column(Struct, frozen=True, array_like=True):
    field: str
    layout: CellLayout
    sizes: list[Count]  # bytes of each cell
    lengths: list[Count]  # of each cell's first axis, for samplers


class CellRun(Struct, frozen=True, array_like=True):
    """Cells that lie end to end in one block."""

    unit: str
    block: int
    begin: int
    column: Column


class Placement(Struct, frozen=True, array_like=True):
    """Bytes [begin, end) of a put's column are to become a block."""

    column: int
    begin: int
    end: int
    unit: str
    block: int


class Grant(Struct, frozen=True, array_like=True):
    """A reservation made ahead, which saves a small put a round trip. Column i is to become block `first_block` + i.

    Only a queue without a capacity gives them.
    """

    hold: int
    unit: str
    first_block: int
    blocks: int


class PartitionState(Struct, frozen=True):
    """All of a partition but its cells. Snapshots store it."""

    name: str
    next_row: int
    members: dict[int, tuple[Label | None, int]]  # row: its group label, and its place among the rows with that label
    keys: dict[str, int]
    tokens: dict[str, list[int]]
    consumed: dict[str, list[int]]  # by task
    notes: dict[str, str] = {}  # by token


class Cells(Struct, frozen=True):
    """A column with the rows that it belongs to. Snapshots store it."""

    partition: str
    rows: list[int]
    column: Column


class TaskStatus(Struct, frozen=True):
    waiting: int
    leased: int
    consumed: int


class PartitionStatus(Struct, frozen=True):
    rows: int
    ready: dict[str, int]  # rows that have each field
    lost: list[int]
    tasks: dict[str, TaskStatus]


class QueueMessage(Struct, frozen=True, array_like=True, tag=True):
    pass


# To the ledger. Each docstring names the reply.


class Reserve(QueueMessage, frozen=True):
    """Wait for room for a put: `RoomReserved`, or `RowsStored` if the token is known."""

    partition: str
    columns: list[Column]
    rows: list[Count] | None = None
    keys: list[str] | None = None
    groups: list[Label] | None = None
    token: str | None = None
    timeout: Seconds | None = None
    note: str | None = None  # kept with the token


class Restore(QueueMessage, frozen=True):
    """Reserve room for a snapshot: `RoomReserved`."""

    partitions: list[PartitionState]
    cells: list[Cells]


class Commit(QueueMessage, frozen=True):
    """Every block is written, so show them all at once: `RowsStored`."""

    hold: int
    put: Reserve | None = None  # what was written, if the hold is a `Grant`


class Take(QueueMessage, frozen=True):
    """Wait for rows and lease them: `Located`."""

    partition: str
    task: str
    fields: Sequence[str]
    size: Positive
    min_size: Positive | None = None
    group: Positive = 1
    sampler: str = "sequential"
    rank: Count = 0
    ranks: Positive = 1
    timeout: Seconds | None = None


class Acknowledge(QueueMessage, frozen=True):
    """`Confirmed`."""

    hold: int


class ReleaseHold(QueueMessage, frozen=True):
    """Give up a lease, a reservation or a pin: `Confirmed`."""

    hold: int


class Locate(QueueMessage, frozen=True):
    """`Located`. Without rows and keys, every row; without fields, those that all the rows have."""

    partition: str
    rows: list[Count] | None = None
    keys: list[str] | None = None
    fields: list[str] | None = None


class Clear(QueueMessage, frozen=True):
    """`Confirmed`. The units free the memory just after."""

    partition: str
    rows: list[Count] | None = None
    keys: list[str] | None = None


class Pin(QueueMessage, frozen=True):
    """Describe everything, and free nothing until `ReleaseHold`: `Pinned`."""


class ListTokens(QueueMessage, frozen=True):
    """`PutTokens`."""

    partition: str


class GetQueueStatus(QueueMessage, frozen=True):
    """`QueueStatus`, once the units have freed what was cleared before."""


class StopWaiting(QueueMessage, frozen=True):
    """Sent under the number of a request that waits, which then fails. It has no reply of its own."""


class Greet(QueueMessage, frozen=True):
    """`Greeted`."""

    client: bytes  # its name, the same on each of its connections
    leases: list[int]  # that it holds
    epoch: int | None  # of the queue that it met first
    mark: int  # the latest that it was told


class JoinLedger(QueueMessage, frozen=True):
    """From a unit: `Greeted`. The ledger then sends `Drop` on this connection."""

    unit: str
    address: str  # where clients reach it
    epoch: int  # of the queue that its bytes belong to, or 0
    held: list[ByteSpan]


class Dropped(QueueMessage, frozen=True):
    """From a unit, under the number of a `Drop`."""


# To a unit.


class WritePieces(QueueMessage, frozen=True):
    """`Confirmed`."""

    pieces: list[tuple[Count, Count, np.ndarray]]  # block, first byte, bytes


class ReadSpans(QueueMessage, frozen=True):
    """`SpanData`, or `Declined` if any byte is absent."""

    spans: list[ByteSpan]


class Drop(QueueMessage, frozen=True):
    """From the ledger. Writes to an abandoned block may still be under way, and must be refused."""

    spans: list[ByteSpan]
    abandoned: list[int]


# Replies.


class Confirmed(QueueMessage, frozen=True):
    pass


class Declined(QueueMessage, frozen=True):
    problem: Problem
    rows: list[int] = []


class Greeted(QueueMessage, frozen=True):
    epoch: int  # names the queue. One in memory has a new one after a restart, when row numbers mean other rows
    durable: bool
    first_block: int  # the next to be reserved


class SpanData(QueueMessage, frozen=True):
    pieces: list[np.ndarray]  # end to end, they are the spans


class RoomReserved(QueueMessage, frozen=True):
    hold: int
    placements: list[Placement]


class RowsStored(QueueMessage, frozen=True):
    rows: list[int]
    grant: Grant | None = None  # for this connection's next put
    mark: int = 0  # how far the journal must reach for these row numbers to hold


class Located(QueueMessage, frozen=True):
    rows: list[int]
    keys: list[str | None]
    runs: dict[str, list[CellRun]]  # by field, in the order of `rows`
    hold: int | None = None
    mark: int = 0  # as in `RowsStored`


class Pinned(QueueMessage, frozen=True):
    hold: int
    partitions: list[PartitionState]
    runs: list[tuple[str, list[int], CellRun]]  # partition, rows, their cells


class PutTokens(QueueMessage, frozen=True):
    tokens: dict[str, str | None]  # with their notes


class QueueStatus(QueueMessage, frozen=True):
    bytes: int  # stored or reserved
    capacity: int | None
    units: dict[str, int]  # bytes, by address, or with `--data` by name
    partitions: dict[str, PartitionStatus]


# Every message travels as (number, message), and a reply carries its request's number.
ClientRequest = Reserve | Restore | Commit | Take | Acknowledge | ReleaseHold | Locate | Clear | Pin | ListTokens
LedgerRequest = ClientRequest | GetQueueStatus | StopWaiting | Greet | JoinLedger | Dropped
QueueReply = (
    Confirmed | Declined | Greeted | SpanData | RoomReserved | RowsStored | Located | Pinned | PutTokens | QueueStatus
)
