"""Where cells lie, and how many bytes each unit holds."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

from baton.request.errors import Unavailable
from baton.rollouts.ledger.rowset import stretches
from baton.rollouts.messages import CellLayout, CellRun, Column, Drop, Placement

# A cell is named by one integer: its block, shifted, plus its index there. Neighbours differ by one.
_INDEX_BITS = 32
_SPREAD_BYTES = 1 << 20  # a put uses one more unit for each such amount


@dataclass(slots=True)
class CellBlock:
    unit: str
    put: int
    layout: CellLayout
    offsets: "array[int]"  # one more than there are cells
    lengths: list[int]
    live: int  # cells not yet freed


class Space:
    """Bytes count from their reservation until their unit says that it has dropped them."""

    def __init__(self, first_block: int) -> None:
        self.units: dict[str, int] = {}
        self._blocks: dict[int, CellBlock] = {}
        self._next_block = first_block
        self._drops: dict[str, Drop] = {}

    @property
    def used(self) -> int:
        return sum(self.units.values())

    def allocate(self, put: int, columns: list[Column]) -> tuple[list[Placement], list[list[int]]]:
        """Spread columns over the emptiest units. Returns what to write, and each column's cells."""
        if not self.units:
            raise Unavailable("the queue has no storage unit left")
        placements: list[Placement] = []
        cells: list[list[int]] = []
        units = sorted(self.units, key=self.units.__getitem__)
        for number, column in enumerate(columns):
            count, offsets = len(column.sizes), list(accumulate(column.sizes, initial=0))
            parts = max(1, min(len(units), count, offsets[-1] // _SPREAD_BYTES))
            cells.append([])
            for unit, (first, end) in zip(units, pairwise(count * n // parts for n in range(parts + 1)), strict=False):
                block = self.new_blocks(1)
                cells[-1] += self.add_block(block, unit, put, column, first, end)
                placements.append(Placement(number, offsets[first], offsets[end], unit, block))
            if offsets[-1] >= _SPREAD_BYTES:
                units.sort(key=self.units.__getitem__)
        return placements, cells

    def new_blocks(self, count: int) -> int:
        """The first of `count` unused block numbers."""
        self._next_block += count
        return self._next_block - count

    def add_block(self, number: int, unit: str, put: int, column: Column, first: int, end: int) -> list[int]:
        """Returns the cells that entries [first, end) of the column become."""
        offsets = array("q", accumulate(column.sizes[first:end], initial=0))
        self._blocks[number] = CellBlock(unit, put, column.layout, offsets, column.lengths[first:end], end - first)
        self.units[unit] += offsets[-1]
        return list(range(number << _INDEX_BITS, (number << _INDEX_BITS) + end - first))

    def abandon(self, unit: str, blocks: Iterable[int]) -> None:
        if unit in self.units:
            self._drops.setdefault(unit, Drop([], [])).abandoned.extend(blocks)

    def block_of(self, cell: int) -> CellBlock:
        return self._blocks[cell >> _INDEX_BITS]

    def length(self, cell: int) -> int:
        return self._blocks[cell >> _INDEX_BITS].lengths[cell % (1 << _INDEX_BITS)]

    def size(self, cells: Iterable[int]) -> int:
        return sum(block.offsets[end] - block.offsets[first] for _, block, first, end in self._stretches(cells))

    def runs(self, field: str, cells: Iterable[int]) -> list[CellRun]:
        runs = []
        for number, block, first, end in self._stretches(cells):
            sizes = [stop - start for start, stop in pairwise(block.offsets[first : end + 1])]
            column = Column(field, block.layout, sizes, block.lengths[first:end])
            runs.append(CellRun(block.unit, number, block.offsets[first], column))
        return runs

    def free(self, cells: Iterable[int], abandoned: bool = False) -> None:
        for number, block, first, end in self._stretches(sorted(cells)):
            block.live -= end - first
            if not block.live:
                del self._blocks[number]
            if block.unit in self.units:
                drop = self._drops.setdefault(block.unit, Drop([], []))
                drop.spans.append((number, block.offsets[first], block.offsets[end]))
                if abandoned:
                    drop.abandoned.append(number)

    def take_drops(self) -> dict[str, Drop]:
        drops, self._drops = self._drops, {}
        return drops

    def dropped(self, unit: str, drop: Drop) -> None:
        if unit in self.units:
            self.units[unit] -= sum(end - begin for _, begin, end in drop.spans)

    def lose(self, unit: str) -> None:
        del self.units[unit]
        self._drops.pop(unit, None)
        for block in self._blocks.values():
            if block.unit == unit:
                block.unit = ""  # a new unit may come up at the same address

    def any_lost(self, cells: Iterable[int]) -> bool:
        return any(not block.unit for _, block, _, _ in self._stretches(cells))

    def is_lost(self, cell: int) -> bool:
        return not self.block_of(cell).unit

    def _stretches(self, cells: Iterable[int]) -> Iterator[tuple[int, CellBlock, int, int]]:
        """(block number, block, first index, end index) of each stretch of neighbouring cells."""
        for start, stop in stretches(cells):
            number, first = divmod(start, 1 << _INDEX_BITS)
            yield number, self._blocks[number], first, first + stop - start
