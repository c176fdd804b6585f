"""What clients, the ledger and storage units say to each other.

A cell is one field of one row, as bytes. A block is the cells of neighbouring rows of one column of one put, end to
end, on one unit. The ledger knows where every cell lies; a unit knows only blocks and byte offsets.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from baton.request.errors import Problem

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]
Seconds = Annotated[float, Meta(ge=0)]
Label = int | str
Span = tuple[Count, Count, Count]  # block, first byte, end byte


class Layout(Struct, frozen=True, array_like=True):
    """How to turn cells back into what was put. Cells of "dense" are raw elements; the others are `wire` values."""

    kind: Literal["dense", "objects", "jagged", "nested", "tensordict", "list"]
    template: bytes = b""  # for arrays, the `wire` form of the same array with no rows
    in_tensordict: bool = False


class Column(Struct, frozen=True, array_like=True):
    field: str
    layout: Layout
    sizes: list[Count]  # bytes of each cell
    lengths: list[Count]  # of each cell's first axis, for samplers


class Run(Struct, frozen=True, array_like=True):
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


class Message(Struct, frozen=True, array_like=True, tag=True):
    pass


# To the ledger. Each docstring names the reply.


class Reserve(Message, frozen=True):
    """Wait for room for a put: `Reserved`, or `Stored` if the token is known."""

    partition: str
    columns: list[Column]
    rows: list[Count] | None = None
    keys: list[str] | None = None
    groups: list[Label] | None = None
    token: str | None = None
    timeout: Seconds | None = None


class Restore(Message, frozen=True):
    """Reserve room for a snapshot: `Reserved`."""

    partitions: list[PartitionState]
    cells: list[Cells]


class Commit(Message, frozen=True):
    """Every block is written, so show them all at once: `Stored`."""

    hold: int
    put: Reserve | None = None  # what was written, if the hold is a `Grant`


class Take(Message, frozen=True):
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


class Acknowledge(Message, frozen=True):
    """`Done`."""

    hold: int


class Release(Message, frozen=True):
    """Give up a lease, a reservation or a pin: `Done`."""

    hold: int


class Locate(Message, frozen=True):
    """`Located`. Without rows and keys, every row; without fields, those that all the rows have."""

    partition: str
    rows: list[Count] | None = None
    keys: list[str] | None = None
    fields: list[str] | None = None


class Clear(Message, frozen=True):
    """`Done`. The units free the memory just after."""

    partition: str
    rows: list[Count] | None = None
    keys: list[str] | None = None


class Pin(Message, frozen=True):
    """Describe everything, and free nothing until `Release`: `Pinned`."""


class ListTokens(Message, frozen=True):
    """`Tokens`."""

    partition: str


class GetStatus(Message, frozen=True):
    """`Status`, once the units have freed what was cleared before."""


class Cancel(Message, frozen=True):
    """Sent under the number of a request that waits, which then fails. It has no reply of its own."""


class Greet(Message, frozen=True):
    """`Greeted`."""


class Join(Message, frozen=True):
    """From a new, empty unit: `Greeted`. The ledger then sends `Drop` on this connection."""

    unit: str  # where clients reach it


class Dropped(Message, frozen=True):
    """From a unit, under the number of a `Drop`."""


# To a unit.


class Write(Message, frozen=True):
    """`Done`."""

    pieces: list[tuple[Count, Count, np.ndarray]]  # block, first byte, bytes


class Read(Message, frozen=True):
    """`Data`, or `Failed` if any byte is absent."""

    spans: list[Span]


class Drop(Message, frozen=True):
    """From the ledger. Writes to an abandoned block may still be under way, and must be refused."""

    spans: list[Span]
    abandoned: list[int]


# Replies.


class Done(Message, frozen=True):
    pass


class Failed(Message, frozen=True):
    problem: Problem
    rows: list[int] = []


class Greeted(Message, frozen=True):
    epoch: int  # differs after a restart, when row numbers mean other rows


class Data(Message, frozen=True):
    pieces: list[np.ndarray]  # end to end, they are the spans


class Reserved(Message, frozen=True):
    hold: int
    placements: list[Placement]


class Stored(Message, frozen=True):
    rows: list[int]
    grant: Grant | None = None  # for this connection's next put


class Located(Message, frozen=True):
    rows: list[int]
    keys: list[str | None]
    runs: dict[str, list[Run]]  # by field, in the order of `rows`
    hold: int | None = None


class Pinned(Message, frozen=True):
    hold: int
    partitions: list[PartitionState]
    runs: list[tuple[str, list[int], Run]]  # partition, rows, their cells


class Tokens(Message, frozen=True):
    tokens: list[str]


class Status(Message, frozen=True):
    bytes: int  # stored or reserved
    capacity: int | None
    units: dict[str, int]  # bytes, by address
    partitions: dict[str, PartitionStatus]


# Every message travels as (number, message), and a reply carries its request's number.
ClientRequest = Reserve | Restore | Commit | Take | Acknowledge | Release | Locate | Clear | Pin | ListTokens
LedgerRequest = ClientRequest | GetStatus | Cancel | Greet | Join | Dropped
Reply = Done | Failed | Greeted | Data | Reserved | Stored | Located | Pinned | Tokens | Status
