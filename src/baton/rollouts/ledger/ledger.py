"""The ledger's operations. One that must wait returns None, and its caller tries again after a change."""

import sys
from collections import OrderedDict
from collections.abc import Iterable
from itertools import count

from baton.request.errors import Conflict, InvalidRequest, NotFound, TooLarge
from baton.rollouts.errors import LeaseLost, NotStored
from baton.rollouts.ledger import changes as c
from baton.rollouts.ledger.capacity import Capacity
from baton.rollouts.ledger.checks import check_put, check_restore, check_take
from baton.rollouts.ledger.dealing import deal
from baton.rollouts.ledger.holds import HeldGrant, HeldPin, HeldRoom, HeldRows, Holding
from baton.rollouts.ledger.partition import Partition
from baton.rollouts.ledger.rowset import RowSet, stretches
from baton.rollouts.ledger.space import Space
from baton.rollouts.messages import (
    ByteSpan,
    Clear,
    Drop,
    Grant,
    Locate,
    Located,
    Pinned,
    QueueStatus,
    Reserve,
    Restore,
    RoomReserved,
    RowsStored,
    Take,
)
from baton.rollouts.samplers import BUILT_IN, Sampler

_COMMITS_KEPT = 4096
_GRANTED_BLOCKS = 16


class Ledger:
    changes: list[c.Change] | None = None  # a durable ledger collects them

    def __init__(
        self, capacity: Capacity | None, samplers: dict[str, Sampler] | None = None, first_block: int = 0
    ) -> None:
        self.capacity = capacity
        self.space = Space(first_block)
        self._samplers = BUILT_IN | (samplers or {})
        self._partitions: dict[str, Partition] = {}
        self._next_rows: dict[str, int] = {}  # of cleared partitions
        self._holds: dict[int, Holding] = {}
        self._hold_numbers = count()
        self._grants: dict[bytes, int] = {}  # each owner's latest
        self._clients: dict[bytes, bytes] = {}  # each owner's name
        # For a client that repeats its last word on a new connection, not knowing whether it arrived:
        self._revoked: set[int] = set()
        self._committed: OrderedDict[int, list[c.Stretch]] = OrderedDict()  # the rows of the latest puts
        self._forgotten = -1  # the highest hold that has left `_committed`

    def greet(self, owner: bytes, client: bytes, leases: list[int]) -> None:
        self._clients[owner] = client

    def reserve(self, owner: bytes, put: Reserve) -> RoomReserved | RowsStored | None:
        check_put(put)
        partition = self._view(put.partition)
        if put.token in partition.tokens:
            return RowsStored(partition.tokens[put.token])
        if put.rows is not None:
            partition.find(put.rows, None)
        if not put.columns[0].sizes:
            return RowsStored([])
        return self._reserve(owner, put) if self._fits(partition, put) else None

    def restore(self, owner: bytes, restore: Restore) -> RoomReserved:
        check_restore(restore)
        self._check_vacant(restore)
        size = sum(sum(cells.column.sizes) for cells in restore.cells)
        if self.capacity and size > (free := self.capacity.size - self.space.used):
            raise TooLarge(f"the snapshot has {size:,} bytes, and only {free:,} are free")
        return self._reserve(owner, restore)

    def grant(self, owner: bytes) -> Grant | None:
        """A new grant, unless the owner has one that is unused."""
        if self.capacity or not self.space.addresses or self._grants.get(owner) in self._holds:
            return None
        unit = min(self.space.addresses, key=self.space.units.__getitem__)
        first_block = self.space.new_blocks(_GRANTED_BLOCKS)
        grant = Grant(next(self._hold_numbers), self.space.addresses[unit], first_block, _GRANTED_BLOCKS)
        self._holds[grant.hold], self._grants[owner] = HeldGrant(owner, unit, grant), grant.hold
        return grant

    def commit(self, number: int, put: Reserve | None = None) -> RowsStored:
        """Show all of a reservation's cells, or none of them."""
        held = self._holds.get(number)
        if isinstance(held, HeldGrant) and put:
            held = self._holds[number] = self._fill_grant(held, put)
        if number in self._committed:
            return RowsStored([row for stretch in self._committed[number] for row in range(*stretch)])
        if not isinstance(held, HeldRoom):
            if number in self._revoked or number > self._forgotten:
                raise NotStored("nothing was stored: the reservation ended with its connection or its storage unit")
            raise Conflict(
                "the put ended too long ago to tell whether it was stored; give puts a `token` to retry them"
            )
        try:
            if any("" in self.space.units_of(cells) for cells in held.cells):
                raise NotStored("nothing was stored: a storage unit was lost meanwhile")
            if isinstance(held.request, Restore):
                rows = self._commit_restore(number, held.request, held.cells)
            else:
                rows = self._commit_put(number, held.request, held.cells)
        finally:
            self.release(number)
        self._remember(number, rows)
        return RowsStored(rows)

    def take(self, owner: bytes, take: Take) -> Located | None:
        check_take(take)
        if take.sampler not in self._samplers:
            raise InvalidRequest(f"no sampler {take.sampler!r}; the queue has {', '.join(self._samplers)}", "sampler")
        if (partition := self._partitions.get(take.partition)) is None:
            return None
        task = partition.task(take.task)
        terms = c.DealTerms(frozenset(take.fields), take.size, take.group, take.sampler, take.ranks)
        if terms != task.terms:
            task.change_terms(terms)
            self._note(c.TermsChanged(take.partition, take.task, terms))
        if any(field.lost for field in partition.fields.values()):
            wanted = task.open.copy()
            wanted.add(task.dealt)
            partition.check_intact(wanted, take.fields)
        dealt = [] if task.has_hand(take.rank) else deal(partition, take, self._samplers[take.sampler])
        if dealt is None:
            return None
        number, client = next(self._hold_numbers), self._clients.get(owner, owner)
        lease = c.RowsLeased(number, client, take.partition, take.task, take.rank, dealt)
        self._note(lease)
        return partition.locate(self._apply_lease(owner, lease), take.fields, number)

    def explain_wait(self, request: Reserve | Take) -> str:
        if isinstance(request, Reserve):
            size = sum(sum(column.sizes) for column in request.columns)
            if not self.capacity or not self.space.addresses:
                return "no storage unit is up"
            return f"no room for {size:,} bytes: {self.space.used:,} of {self.capacity.size:,} are in use"
        if request.partition not in self._partitions:
            return f"nothing has been put in partition {request.partition!r}"
        partition = self._partitions[request.partition]
        ready = sum(1 for _ in partition.ready_rows(request))
        wanted = (request.min_size or request.size) * request.ranks
        groups = f" in whole groups of {request.group}" if request.group > 1 else ""
        absent = "".join(f"; no row has {name!r}" for name in request.fields if name not in partition.fields)
        return f"task {request.task!r} needs {wanted} rows{groups} of {request.partition!r}; {ready} are ready{absent}"

    def acknowledge(self, number: int) -> None:
        if number in self._revoked:
            raise LeaseLost("the lease ended with its connection, and the rows went back to their task")
        if isinstance(held := self._holds.get(number), HeldRows):
            del self._holds[number]
            held.task.acknowledge(held.rows)
            self._note(c.LeaseAcknowledged(number))

    def release(self, number: int) -> None:
        held = self._holds.pop(number, None)
        if isinstance(held, HeldRows):
            held.task.give_back(held.terms, held.lease.rank, held.rows)
            self._note(c.LeaseReleased(number, number in self._revoked))
        elif isinstance(held, HeldRoom):
            self.space.free((cell for cells in held.cells for cell in cells), abandoned=True)
        elif isinstance(held, HeldGrant):
            first = held.grant.first_block
            self.space.abandon(held.unit, range(first, first + held.grant.blocks))

    def release_all(self, owner: bytes) -> None:
        self._grants.pop(owner, None)
        self._clients.pop(owner, None)
        for number in [number for number, held in reversed(self._holds.items()) if held.owner == owner]:
            self._revoke(number)

    def locate(self, request: Locate) -> Located:
        if request.partition not in self._partitions and request.rows is None:
            raise NotFound(f"there is no partition {request.partition!r}", "partition")
        partition = self._view(request.partition)
        return partition.locate(partition.find(request.rows, request.keys), request.fields)

    def clear(self, request: Clear) -> None:
        if (partition := self._partitions.get(request.partition)) is None:
            return
        self._note(c.RowsCleared(request.partition, request.rows, request.keys))
        if request.rows is not None or request.keys is not None:
            by_key = [partition.row_of[key] for key in request.keys or () if key in partition.row_of]
            partition.remove([*(request.rows or ()), *by_key])
        else:
            self.space.free(cell for field in partition.fields.values() for cell in field.cells.values())
            self._next_rows[partition.name] = self._partitions.pop(partition.name).next_row

    def pin(self, owner: bytes) -> Pinned:
        runs = []
        for partition in self._partitions.values():
            partition.check_intact(RowSet(partition.find(None, None)), list(partition.fields))
            for name, field in partition.fields.items():
                rows, start = sorted(field.cells, key=field.cells.__getitem__), 0
                for run in self.space.runs(name, [field.cells[row] for row in rows]):
                    runs.append((partition.name, rows[start : start + len(run.column.sizes)], run))
                    start += len(run.column.sizes)
        number = next(self._hold_numbers)
        self._holds[number] = HeldPin(owner)
        return Pinned(number, [partition.state() for partition in self._partitions.values()], runs)

    def take_drops(self) -> dict[str, Drop]:
        """What the units may now forget. Tell `space.dropped` when each has."""
        return {} if any(isinstance(held, HeldPin) for held in self._holds.values()) else self.space.take_drops()

    def add_unit(self, unit: str, address: str = "", held: Iterable[ByteSpan] = ()) -> None:
        self.space.units[unit], self.space.addresses[unit] = 0, address or unit

    def lose_unit(self, unit: str) -> None:
        self.space.lose(unit)
        self._revoke_grants(unit)
        for partition in self._partitions.values():
            partition.note_losses()

    def tokens(self, name: str) -> dict[str, str | None]:
        partition = self._view(name)
        return {token: partition.notes.get(token) for token in partition.tokens}

    def status(self) -> QueueStatus:
        partitions = {name: partition.status() for name, partition in self._partitions.items()}
        return QueueStatus(
            self.space.used, self.capacity.size if self.capacity else None, dict(self.space.units), partitions
        )

    def _note(self, change: c.Change) -> None:
        if self.changes is not None:
            self.changes.append(change)

    def _revoke(self, number: int) -> None:
        self._revoked.add(number)
        self.release(number)

    def _revoke_grants(self, unit: str) -> None:
        for number, held in list(self._holds.items()):
            if isinstance(held, HeldGrant) and held.unit == unit:
                self._revoke(number)

    def _remember(self, number: int, rows: list[int]) -> None:
        self._committed[number] = list(stretches(rows))
        if len(self._committed) > _COMMITS_KEPT:
            self._forgotten = max(self._forgotten, self._committed.popitem(last=False)[0])

    def _view(self, name: str) -> Partition:
        """The partition, or an empty one that is not kept."""
        if name in self._partitions:
            return self._partitions[name]
        return Partition(name, self.space, self._next_rows.get(name, 0))

    def _fits(self, partition: Partition, put: Reserve) -> bool:
        size = sum(sum(column.sizes) for column in put.columns)
        if self.capacity is None or self.space.used + size <= self.capacity.limit(0):
            return True
        rows = put.rows or [partition.row_of.get(key, -1) for key in put.keys or ()]
        cells = [partition.cells_of(row) for row in rows]
        earlier_puts = min((len({self.space.block_of(cell).put for cell in row}) for row in cells), default=0)
        own = self.space.size(cell for row in cells for cell in row if not self.space.is_lost(cell))
        return self.capacity.fits(self.space.used, size, earlier_puts, own)

    def _reserve(self, owner: bytes, request: Reserve | Restore) -> RoomReserved:
        columns = request.columns if isinstance(request, Reserve) else [cells.column for cells in request.cells]
        number = next(self._hold_numbers)
        placements, cells = self.space.allocate(number, columns)
        self._holds[number] = HeldRoom(owner, request, cells)
        return RoomReserved(number, placements)

    def _fill_grant(self, held: HeldGrant, put: Reserve) -> HeldRoom:
        check_put(put)
        grant, rows = held.grant, len(put.columns[0].sizes)
        if not rows or len(put.columns) > grant.blocks:
            raise NotStored("nothing was stored: the put does not fit its grant")
        cells = [
            list(
                self.space.add_block(
                    c.BlockState(block, held.unit, grant.hold, column.layout, column.sizes, column.lengths)
                )
            )
            for block, column in enumerate(put.columns, grant.first_block)
        ]
        return HeldRoom(held.owner, put, cells)

    def _commit_put(self, number: int, put: Reserve, cells: list[list[int]]) -> list[int]:
        tokens = self._view(put.partition).tokens
        if put.token in tokens:  # another attempt at the same put won the race
            return tokens[put.token]
        by_field = {column.field: own for column, own in zip(put.columns, cells, strict=True)}
        blocks = {field: self._blocks_to_store(own) for field, own in by_field.items()}
        change = c.RowsPut(number, put.partition, blocks, put.rows, put.keys, put.groups, put.token, put.note)
        rows = self._apply_put(change, by_field)
        del self._holds[number]
        self._note(change)
        return rows

    def _commit_restore(self, number: int, restore: Restore, cells: list[list[int]]) -> list[int]:
        self._check_vacant(restore)
        columns = [
            (saved.partition, saved.column.field, saved.rows, self._blocks_to_store(own))
            for saved, own in zip(restore.cells, cells, strict=True)
        ]
        change = c.SnapshotLoaded(number, restore.partitions, columns)
        self._apply_load(change, cells)
        del self._holds[number]
        self._note(change)
        return []

    def _blocks_to_store(self, cells: list[int]) -> list[c.BlockState]:
        if self.changes is None:
            return []
        return [self.space.block_state(block) for block, _, _ in self.space.entries(cells)]

    def _apply_put(self, put: c.RowsPut, cells: dict[str, list[int]]) -> list[int]:
        partition = self._view(put.partition)
        if put.rows is None:
            rows = partition.add_rows(len(next(iter(cells.values()))), put.keys, put.groups)
        else:
            rows = partition.find(put.rows, None)
        self._partitions[put.partition] = partition
        for field, own in cells.items():
            partition.set_cells(field, rows, own)
        if put.token is not None:
            partition.tokens[put.token] = rows
            if put.note is not None:
                partition.notes[put.token] = sys.intern(put.note)  # most are alike
        return rows

    def _apply_load(self, load: c.SnapshotLoaded, cells: list[list[int]]) -> None:
        for state in load.partitions:
            self._partitions[state.name] = self._view(state.name)
            self._partitions[state.name].restore(state)
        for (partition, field, rows, _), own in zip(load.columns, cells, strict=True):
            self._partitions[partition].set_cells(field, rows, own)

    def _apply_lease(self, owner: bytes, lease: c.RowsLeased) -> list[int]:
        task = self._partitions[lease.partition].task(lease.task)
        rows = task.lease(lease.rank, lease.dealt)
        self._holds[lease.hold] = HeldRows(owner, lease, task, task.terms, rows)
        return rows

    def _check_vacant(self, restore: Restore) -> None:
        for state in restore.partitions:
            if state.name in self._partitions:
                raise Conflict(f"the queue has a partition {state.name!r} already; clear it before loading this one")
