"""Sets of row numbers as pages of bits, so that finding the oldest ready rows skips 4,096 others at a time."""

from collections.abc import Iterable, Iterator

_SHIFT = 12
_PAGE = 1 << _SHIFT


class RowSet:
    def __init__(self, rows: Iterable[int] = ()) -> None:
        self._pages = _paged(rows)  # no page is empty

    def copy(self) -> "RowSet":
        other = RowSet()
        other._pages = dict(self._pages)
        return other

    def __len__(self) -> int:
        return sum(bits.bit_count() for bits in self._pages.values())

    def __bool__(self) -> bool:
        return bool(self._pages)

    def __contains__(self, row: int) -> bool:
        return bool(self._pages.get(row >> _SHIFT, 0) >> (row % _PAGE) & 1)

    def __iter__(self) -> Iterator[int]:
        return common(self)

    def add(self, rows: "RowSet") -> None:
        for page, bits in rows._pages.items():
            self._pages[page] = self._pages.get(page, 0) | bits

    def discard(self, rows: "RowSet") -> None:
        for page, bits in rows._pages.items():
            if left := self._pages.get(page, 0) & ~bits:
                self._pages[page] = left
            else:
                self._pages.pop(page, None)


def common(*sets: RowSet) -> Iterator[int]:
    """The rows that are in every set, in ascending order."""
    tables = [each._pages for each in sets]
    sparsest = min(tables, key=len)
    for page in sorted(sparsest):
        bits = -1
        for table in tables:
            bits &= table.get(page, 0)
        digits = bin(bits)[:1:-1]
        place = digits.find("1")
        while place >= 0:
            yield (page << _SHIFT) + place
            place = digits.find("1", place + 1)


def stretches(numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
    """(start, stop) of each stretch of successive numbers, none of which is negative."""
    start = stop = -1
    for number in numbers:
        if number != stop:
            if start >= 0:
                yield start, stop
            start = number
        stop = number + 1
    if start >= 0:
        yield start, stop


def _paged(rows: Iterable[int]) -> dict[int, int]:
    pages: dict[int, int] = {}
    for start, stop in stretches(rows):
        for page in range(start >> _SHIFT, ((stop - 1) >> _SHIFT) + 1):
            low, high = max(start - page * _PAGE, 0), min(stop - page * _PAGE, _PAGE)
            pages[page] = pages.get(page, 0) | ((1 << high) - (1 << low))
    return pages
