"""One partition's table: its rows, their keys and groups, and which cells are ready."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from baton.request.errors import NotFound
from baton.rollouts.errors import RowsLost, RowsMissing
from baton.rollouts.ledger.rowset import RowSet, common
from baton.rollouts.ledger.space import Space
from baton.rollouts.ledger.task import TaskProgress
from baton.rollouts.messages import Label, Located, PartitionState, PartitionStatus, Take
from baton.rollouts.samplers import Group


class FieldCells:
    def __init__(self) -> None:
        self.cells: dict[int, int] = {}  # by row
        self.ready = RowSet()  # the keys of `cells`
        self.lost = RowSet()  # those of them whose unit is gone


class Partition:
    """Row numbers are never reused, so a late put or get can only miss: it never meets another row."""

    def __init__(self, name: str, space: Space, next_row: int = 0) -> None:
        self.name = name
        self.next_row = next_row
        self.fields: dict[str, FieldCells] = {}
        self.tasks: dict[str, TaskProgress] = {}
        self.tokens: dict[str, list[int]] = {}  # they outlive their rows, so that a late retry stores nothing
        self.notes: dict[str, str] = {}  # by token
        self.row_of: dict[str, int] = {}
        self._key_of: dict[int, str] = {}
        self._space = space
        self._rows = RowSet()
        self._members: dict[int, tuple[Label | None, int]] = {}
        self.next_place: dict[Label | None, int] = {}
        self._living: Counter[Label | None] = Counter()

    def __contains__(self, row: int) -> bool:
        return row in self._members

    def __len__(self) -> int:
        return len(self._members)

    def task(self, name: str) -> TaskProgress:
        if name not in self.tasks:
            self.tasks[name] = TaskProgress(self._rows.copy())
        return self.tasks[name]

    def find(self, rows: list[int] | None, keys: list[str] | None) -> list[int]:
        """The rows meant, which must all exist."""
        if keys is not None:
            if unknown := [key for key in keys if key not in self.row_of]:
                more = f" (and {len(unknown) - 1} more)" if len(unknown) > 1 else ""
                raise NotFound(f"partition {self.name!r} has no row with the key {unknown[0]!r}{more}", "keys")
            return [self.row_of[key] for key in keys]
        if rows is None:
            return list(self._rows)
        if absent := [row for row in rows if row not in self._members]:
            raise RowsMissing.about(self.name, absent, "never put, or cleared")
        return rows

    def add_rows(self, count: int, keys: list[str] | None, labels: Sequence[Label | None] | None) -> list[int]:
        """One row for each place: the row that has its key already, or a new one."""
        rows, first = [], self.next_row
        for index in range(count):
            if keys is not None and keys[index] in self.row_of:
                rows.append(self.row_of[keys[index]])
                continue
            row, self.next_row = self.next_row, self.next_row + 1
            label = None if labels is None else labels[index]
            self._add_member(row, label, self.next_place.get(label, 0))
            if keys is not None:
                self.row_of[keys[index]], self._key_of[row] = row, keys[index]
            rows.append(row)
        new = RowSet(range(first, self.next_row))
        self._rows.add(new)
        for task in self.tasks.values():
            task.open.add(new)
        return rows

    def set_cells(self, name: str, rows: list[int], cells: list[int]) -> None:
        field, touched = self.fields.setdefault(name, FieldCells()), RowSet(rows)
        self._space.free(field.cells[row] for row in common(touched, field.ready))
        field.cells.update(zip(rows, cells, strict=True))
        field.ready.add(touched)
        field.lost.discard(touched)

    def remove(self, rows: list[int]) -> None:
        """Rows that do not exist are ignored, so that a clear can be repeated."""
        rows = [row for row in set(rows) if row in self._members]
        gone = RowSet(rows)
        for name, field in list(self.fields.items()):
            self._space.free([field.cells.pop(row) for row in rows if row in field.cells])
            field.ready.discard(gone)
            field.lost.discard(gone)
            if not field.cells:
                del self.fields[name]
        for row in rows:
            label, _ = self._members.pop(row)
            self._living[label] -= 1
            if not self._living[label]:
                del self._living[label], self.next_place[label]
            if row in self._key_of:
                del self.row_of[self._key_of.pop(row)]
        self._rows.discard(gone)
        for task in self.tasks.values():
            task.forget(gone)

    def cells_of(self, row: int) -> list[int]:
        return [field.cells[row] for field in self.fields.values() if row in field.cells]

    def ready_rows(self, take: Take) -> Iterator[int]:
        if not all(name in self.fields for name in take.fields):
            return iter(())
        return common(self.task(take.task).open, *(self.fields[name].ready for name in take.fields))

    def ready_groups(self, take: Take) -> Iterator[Group]:
        """A group is `take.group` successive rows with one label. It is ready when all of them are."""
        partial: dict[tuple[Label | None, int], list[int]] = {}
        for row in self.ready_rows(take):
            label, place = self._members[row]
            rows = partial.setdefault((label, place // take.group), [])
            rows.append(row)
            if len(rows) == take.group:
                cells = [self.fields[name].cells[member] for name in take.fields for member in rows]
                yield Group(tuple(rows), sum(map(self._space.length, cells)), label, tuple(map(self._key_of.get, rows)))

    def locate(self, rows: list[int], names: Sequence[str] | None, hold: int | None = None) -> Located:
        if names is None:
            names = [name for name, field in self.fields.items() if all(row in field.cells for row in rows)]
        runs = {}
        for name in names:
            cells = (self.fields.get(name) or FieldCells()).cells
            if absent := [row for row in rows if row not in cells]:
                raise RowsMissing.about(self.name, absent, f"the field {name!r} has not been put")
            runs[name] = self._space.runs(name, [cells[row] for row in rows])
        if any(not run.unit for column in runs.values() for run in column):
            self.check_intact(RowSet(rows), names)
        return Located(rows, [self._key_of.get(row) for row in rows], runs, hold)

    def note_losses(self) -> None:
        for field in self.fields.values():
            field.lost = RowSet(row for row, cell in field.cells.items() if self._space.is_lost(cell))

    def check_intact(self, rows: RowSet, names: Sequence[str]) -> None:
        lost = {name: list(common(rows, self.fields[name].lost)) for name in names if name in self.fields}
        if hit := [name for name in lost if lost[name]]:
            cause = f"{', '.join(map(repr, hit))} lost with a storage unit; clear these rows, or put the fields again"
            raise RowsLost.about(self.name, (row for name in hit for row in lost[name]), cause)

    def status(self) -> PartitionStatus:
        lost = sorted({row for field in self.fields.values() for row in field.lost})
        ready = {name: len(field.cells) for name, field in self.fields.items()}
        tasks = {name: task.status(len(self)) for name, task in self.tasks.items()}
        return PartitionStatus(len(self), ready, lost, tasks)

    def state(self) -> PartitionState:
        """Leased rows are saved as not yet taken."""
        consumed = {name: list(task.consumed(self._rows)) for name, task in self.tasks.items()}
        return PartitionState(
            self.name,
            self.next_row,
            dict(self._members),
            dict(self.row_of),
            dict(self.tokens),
            consumed,
            dict(self.notes),
        )

    def restore(self, state: PartitionState) -> None:
        self.next_row = max(self.next_row, state.next_row)
        for row, (label, place) in sorted(state.members.items()):
            self._add_member(row, label, place)
        self._rows = RowSet(state.members)
        self.row_of, self.tokens = dict(state.keys), dict(state.tokens)
        self.notes = {token: sys.intern(note) for token, note in state.notes.items()}
        self._key_of = {row: key for key, row in state.keys.items()}
        for name, rows in state.consumed.items():
            self.task(name).open.discard(RowSet(rows))

    def _add_member(self, row: int, label: Label | None, place: int) -> None:
        self._members[row] = label, place
        self.next_place[label] = place + 1
        self._living[label] += 1
