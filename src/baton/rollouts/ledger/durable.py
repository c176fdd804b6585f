"""A ledger that can be rebuilt from its changes, and whose units come back with their bytes."""

from collections.abc import Iterable
from itertools import count

from baton.rollouts.ledger import changes as c
from baton.rollouts.ledger.capacity import Capacity
from baton.rollouts.ledger.holds import HeldRoom, HeldRows
from baton.rollouts.ledger.ledger import Ledger
from baton.rollouts.ledger.rowset import RowSet, common
from baton.rollouts.ledger.space import cells_in
from baton.rollouts.messages import ByteSpan, Clear
from baton.rollouts.samplers import Sampler

LIFE_BITS = 44  # holds and blocks are numbered from the ledger's life, shifted, so no number serves twice


class DurableLedger(Ledger):
    """Its caller must store `changes` before it tells anyone of them. Of the holds, only leases are stored."""

    def __init__(
        self, capacity: Capacity | None, samplers: dict[str, Sampler], life: int, history: Iterable[c.Change]
    ) -> None:
        super().__init__(capacity, samplers, first_block=life << LIFE_BITS)
        self._hold_numbers = count(life << LIFE_BITS)
        for change in history:
            self._replay(change)
        for unit, drop in self.space.take_drops().items():
            self.space.dropped(unit, drop)
        for partition in self._partitions.values():
            partition.note_losses()
        self._absent = {held.owner for held in self._holds.values()}
        self.changes: list[c.Change] = []

    def greet(self, owner: bytes, client: bytes, leases: list[int]) -> None:
        """A client gets back the leases that it knows of. Of any other, the news died with the ledger."""
        super().greet(owner, client, leases)
        if client in self._absent:
            self._absent.remove(client)
            for number in leases:
                if (held := self._holds.get(number)) and held.owner == client:
                    held.owner = owner
            self.release_all(client)

    def release_absent(self) -> None:
        """End the leases of clients that have not come back since the restart."""
        while self._absent:
            self.release_all(self._absent.pop())

    def add_unit(self, unit: str, address: str = "", held: Iterable[ByteSpan] = ()) -> None:
        super().add_unit(unit, address, held)
        fields = (field for partition in self._partitions.values() for field in partition.fields.values())
        if self.space.reconcile(unit, held, (sorted(field.cells.values()) for field in fields)):
            for partition in self._partitions.values():
                partition.note_losses()

    def lose_unit(self, unit: str) -> None:
        """Its rows only wait for it. Puts that were under way to it start again."""
        self.space.suspend(unit)
        for number, held in list(self._holds.items()):
            if isinstance(held, HeldRoom) and any(unit in self.space.units_of(cells) for cells in held.cells):
                self._revoke(number)
        self._revoke_grants(unit)

    def weight(self) -> int:
        """About how many numbers `state` would hold."""
        total = len(self._next_rows) + len(self._revoked)
        for partition in self._partitions.values():
            cells = sum(len(field.cells) for field in partition.fields.values())
            total += cells + len(partition.tokens) + len(partition) * (1 + len(partition.tasks))
        return total

    def state(self) -> c.LedgerState:
        partitions = self._partitions.values()
        fields = [
            c.FieldState(partition.name, name, list(field.cells), self.space.entries(field.cells.values()))
            for partition in partitions
            for name, field in partition.fields.items()
        ]
        tasks = {(partition.name, name): task for partition in partitions for name, task in partition.tasks.items()}
        leases = [
            c.LeaseState(number, lease.client, lease.partition, lease.task, held.terms, lease.rank, held.rows)
            for number, held in self._holds.items()
            if isinstance(held, HeldRows) and tasks.get(((lease := held.lease).partition, lease.task)) is held.task
        ]
        return c.LedgerState(
            [partition.state() for partition in partitions],
            {partition.name: list(partition.next_place.items()) for partition in partitions},
            [self.space.block_state(block) for block in {block for field in fields for block, _, _ in field.cells}],
            fields,
            [c.TaskState(*names, task.terms, task.waiting_hands()) for names, task in tasks.items()],
            leases,
            self._next_rows,
            list(self._revoked),
            list(self._committed.items()),
            self._forgotten,
        )

    def _replay(self, change: c.Change) -> None:
        match change:
            case c.LedgerState():
                self._load(change)
            case c.RowsPut():
                cells = {field: self._add_blocks(blocks) for field, blocks in change.columns.items()}
                self._remember(change.hold, self._apply_put(change, cells))
            case c.SnapshotLoaded():
                self._apply_load(change, [self._add_blocks(blocks) for *_, blocks in change.columns])
                self._remember(change.hold, [])
            case c.RowsCleared():
                self.clear(Clear(change.partition, change.rows, change.keys))
            case c.TermsChanged():
                self._partitions[change.partition].task(change.task).change_terms(change.terms)
            case c.RowsLeased():
                self._apply_lease(change.client, change)
            case c.LeaseAcknowledged():
                self.acknowledge(change.hold)
            case c.LeaseReleased():
                (self._revoke if change.revoked else self.release)(change.hold)

    def _add_blocks(self, blocks: list[c.BlockState]) -> list[int]:
        return [cell for block in blocks for cell in self.space.add_block(block)]

    def _load(self, state: c.LedgerState) -> None:
        self._next_rows, self._revoked, self._forgotten = state.next_rows, set(state.revoked), state.forgotten
        self._committed.update(state.committed)
        self._apply_load(c.SnapshotLoaded(0, state.partitions, []), [])
        for name, places in state.next_places.items():
            self._partitions[name].next_place.update(places)
        unused = set(self._add_blocks(state.blocks))
        for field in state.fields:
            cells = [cell for entries in field.cells for cell in cells_in(*entries)]
            self._partitions[field.partition].set_cells(field.field, field.rows, cells)
            unused.difference_update(cells)
        self.space.free(unused)
        for saved in state.tasks:
            self._partitions[saved.partition].task(saved.task).restore(saved.terms, saved.hands)
        for lease in state.leases:
            task = self._partitions[lease.partition].task(lease.task)
            task.mark_leased(list(common(RowSet(lease.rows), task.open)))  # some may have been cleared
            origin = c.RowsLeased(lease.hold, lease.client, lease.partition, lease.task, lease.rank, [])
            self._holds[lease.hold] = HeldRows(lease.client, origin, task, lease.terms, lease.rows)
