"""What can go wrong with rows. Each error names them in its message and lists them in `rows`."""

from collections.abc import Iterable

from baton.request.errors import BatonError, Conflict, NotFound, Unavailable

_MOST_SPANS = 12


class RowsError(BatonError):
    """The base of errors that are about particular rows."""

    code = "rows_error"
    rows: list[int] = []

    @classmethod
    def about(cls, partition: str, rows: Iterable[int], cause: str) -> "RowsError":
        ordered = sorted(set(rows))
        error = cls(f"{name_rows(ordered)} of partition {partition!r}: {cause}")
        error.rows = ordered
        return error


class RowsMissing(RowsError, NotFound):
    """The rows were never put, were cleared, or lack a field."""

    code = "rows_missing"


class RowsLost(RowsError, Unavailable):
    """The storage unit or the ledger that held the rows is gone."""

    code = "rows_lost"


class LeaseLost(RowsError, Conflict):
    """The holder was silent for too long, so the rows went back to their task. Nothing was acknowledged."""

    code = "lease_lost"


class NotStored(Unavailable):
    """A put failed as a whole, and can safely be made again."""

    code = "not_stored"


class DiskFull(NotStored):
    code = "disk_full"


class TimedOut(BatonError, TimeoutError):
    code, status = "timed_out", 408


def name_rows(ordered: list[int]) -> str:
    """Such as "rows 0-63, 70"."""
    spans: list[list[int]] = []
    for row in ordered:
        if spans and spans[-1][1] == row - 1:
            spans[-1][1] = row
        else:
            spans.append([row, row])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans[:_MOST_SPANS])
    if len(spans) > _MOST_SPANS:
        text += f", ... ({len(ordered)} in all)"
    return f"row {text}" if len(ordered) == 1 else f"rows {text}"
