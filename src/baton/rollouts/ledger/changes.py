"""What a durable ledger stores: a `LedgerState`, and the changes since. These structs are a stored format.

They are written as msgpack arrays, so the order of fields and the tags are fixed. See `database.VERSION`.
"""

from msgspec import Struct

from baton.rollouts.messages import CellLayout, Label, PartitionState

Stretch = tuple[int, int]  # the numbers [start, stop)


class DealTerms(Struct, frozen=True, array_like=True):
    """What the takes of all of a task's ranks have in common."""

    fields: frozenset[str]
    size: int
    group: int
    sampler: str
    ranks: int


class BlockState(Struct, frozen=True, array_like=True):
    number: int
    unit: str
    put: int
    layout: CellLayout
    sizes: list[int]
    lengths: list[int]


class FieldState(Struct, frozen=True, array_like=True):
    partition: str
    field: str
    rows: list[int]
    cells: list[tuple[int, int, int]]  # in the order of `rows`: a block, and its entries [first, end)


class TaskState(Struct, frozen=True, array_like=True):
    partition: str
    task: str
    terms: DealTerms | None
    hands: dict[int, list[list[int]]]  # by rank


class LeaseState(Struct, frozen=True, array_like=True):
    hold: int
    client: bytes
    partition: str
    task: str
    terms: DealTerms | None
    rank: int
    rows: list[int]


class LedgerState(Struct, frozen=True, array_like=True, tag="state"):
    partitions: list[PartitionState]
    next_places: dict[str, list[tuple[Label | None, int]]]  # by partition
    blocks: list[BlockState]
    fields: list[FieldState]
    tasks: list[TaskState]
    leases: list[LeaseState]
    next_rows: dict[str, int]
    revoked: list[int]
    committed: list[tuple[int, list[Stretch]]]
    forgotten: int


class RowsPut(Struct, frozen=True, array_like=True, tag="put"):
    hold: int
    partition: str
    columns: dict[str, list[BlockState]]  # by field
    rows: list[int] | None
    keys: list[str] | None
    groups: list[Label] | None
    token: str | None
    note: str | None = None


class SnapshotLoaded(Struct, frozen=True, array_like=True, tag="load"):
    hold: int
    partitions: list[PartitionState]
    columns: list[tuple[str, str, list[int], list[BlockState]]]  # partition, field, rows, their cells


class RowsCleared(Struct, frozen=True, array_like=True, tag="clear"):
    partition: str
    rows: list[int] | None
    keys: list[str] | None


class TermsChanged(Struct, frozen=True, array_like=True, tag="terms"):
    partition: str
    task: str
    terms: DealTerms


class RowsLeased(Struct, frozen=True, array_like=True, tag="lease"):
    hold: int
    client: bytes
    partition: str
    task: str
    rank: int
    dealt: list[list[int]]  # a new hand for each rank, or none if this rank had one waiting


class LeaseAcknowledged(Struct, frozen=True, array_like=True, tag="acknowledge"):
    hold: int


class LeaseReleased(Struct, frozen=True, array_like=True, tag="release"):
    hold: int
    revoked: bool


Change = (
    LedgerState | RowsPut | SnapshotLoaded | RowsCleared | TermsChanged | RowsLeased | LeaseAcknowledged | LeaseReleased
)
