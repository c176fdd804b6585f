"""Refuse requests that make no sense, before they change anything."""

from collections import Counter
from collections.abc import Hashable, Sequence

from baton.request.errors import InvalidRequest
from baton.rollouts.messages import Reserve, Restore, Take


def check_put(put: Reserve) -> None:
    if not put.columns:
        raise InvalidRequest("a put needs at least one field", "data")
    first = put.columns[0]
    count = len(first.sizes)
    for column in put.columns:
        if not len(column.sizes) == len(column.lengths) == count:
            sizes = f"{first.field!r} has {count} rows but {column.field!r} has {len(column.sizes)}"
            raise InvalidRequest(f"the fields of a put must have the same number of rows: {sizes}", "data")
    if put.rows is not None and put.keys is not None:
        raise InvalidRequest("name rows by number or by key, not both", "keys")
    for name, values in (("rows", put.rows), ("keys", put.keys), ("group", put.groups)):
        if values is not None and len(values) != count:
            raise InvalidRequest(f"`{name}` has {len(values)} entries, but the data has {count} rows", name)
    _check_distinct("data", [column.field for column in put.columns])
    _check_distinct("rows", put.rows or [])
    _check_distinct("keys", put.keys or [])


def check_take(take: Take) -> None:
    if not take.fields:
        raise InvalidRequest("a take needs at least one field", "fields")
    if take.size % take.group:
        raise InvalidRequest(f"size={take.size} counts rows, so it must be a multiple of group={take.group}", "size")
    if take.min_size is not None and take.min_size > take.size:
        raise InvalidRequest(f"min_size={take.min_size} is more than size={take.size}", "min_size")
    if take.rank >= take.ranks:
        raise InvalidRequest(f"rank={take.rank} must be less than ranks={take.ranks}", "rank")


def check_restore(restore: Restore) -> None:
    members = {state.name: state.members for state in restore.partitions}
    for cells in restore.cells:
        whole = len(cells.rows) == len(cells.column.sizes) == len(cells.column.lengths)
        if not whole or not all(row in members.get(cells.partition, ()) for row in cells.rows):
            raise InvalidRequest(f"the snapshot's field {cells.column.field!r} does not match its rows")


def _check_distinct(name: str, values: Sequence[Hashable]) -> None:
    if len(set(values)) < len(values):
        raise InvalidRequest(f"`{name}` has {Counter(values).most_common(1)[0][0]!r} more than once", name)
