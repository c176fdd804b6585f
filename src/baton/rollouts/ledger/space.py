"""Where cells lie, and how many bytes each unit holds."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

from baton.request.errors import Unavailable
from baton.rollouts.ledger.changes import BlockState, Stretch
from baton.rollouts.ledger.rowset import stretches
from baton.rollouts.messages import AWAY, ByteSpan, CellLayout, CellRun, Column, Drop, Placement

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
        self.addresses: dict[str, str] = {}  # of the units that are up
        self._blocks: dict[int, CellBlock] = {}
        self._next_block = first_block
        self._drops: dict[str, Drop] = {}

    @property
    def used(self) -> int:
        return sum(self.units.values())

    def allocate(self, put: int, columns: list[Column]) -> tuple[list[Placement], list[list[int]]]:
        """Spread columns over the emptiest units. Returns what to write, and each column's cells."""
        if not self.addresses:
            raise Unavailable("the queue has no storage unit left")
        placements: list[Placement] = []
        cells: list[list[int]] = []
        units = sorted(self.addresses, key=self.units.__getitem__)
        for number, column in enumerate(columns):
            count, offsets = len(column.sizes), list(accumulate(column.sizes, initial=0))
            parts = max(1, min(len(units), count, offsets[-1] // _SPREAD_BYTES))
            cells.append([])
            for unit, (first, end) in zip(units, pairwise(count * n // parts for n in range(parts + 1)), strict=False):
                block = self.new_blocks(1)
                cells[-1] += self.add_block(
                    BlockState(block, unit, put, column.layout, column.sizes[first:end], column.lengths[first:end])
                )
                placements.append(Placement(number, offsets[first], offsets[end], self.addresses[unit], block))
            if offsets[-1] >= _SPREAD_BYTES:
                units.sort(key=self.units.__getitem__)
        return placements, cells

    def new_blocks(self, count: int) -> int:
        """The first of `count` unused block numbers."""
        self._next_block += count
        return self._next_block - count

    def add_block(self, block: BlockState) -> range:
        """Returns its cells."""
        offsets, count = array("q", accumulate(block.sizes, initial=0)), len(block.sizes)
        self._blocks[block.number] = CellBlock(block.unit, block.put, block.layout, offsets, block.lengths, count)
        if block.unit:
            self.units[block.unit] = self.units.get(block.unit, 0) + offsets[-1]
        return cells_in(block.number, 0, count)

    def block_state(self, number: int) -> BlockState:
        block = self._blocks[number]
        sizes = [stop - start for start, stop in pairwise(block.offsets)]
        return BlockState(number, block.unit, block.put, block.layout, sizes, block.lengths)

    def entries(self, cells: Iterable[int]) -> list[tuple[int, int, int]]:
        """The cells as arguments of `cells_in`."""
        return [(number, first, end) for number, _, first, end in self._stretches(cells)]

    def units_of(self, cells: Iterable[int]) -> set[str]:
        return {block.unit for _, block, _, _ in self._stretches(cells)}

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
            address = block.unit and self.addresses.get(block.unit, AWAY)
            runs.append(CellRun(address, number, block.offsets[first], column))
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
        del self.units[unit], self.addresses[unit]
        self._drops.pop(unit, None)
        for block in self._blocks.values():
            if block.unit == unit:
                block.unit = ""  # a new unit may come up at the same address

    def suspend(self, unit: str) -> None:
        """A durable unit is down, and keeps its blocks."""
        del self.addresses[unit]

    def reconcile(self, unit: str, held: Iterable[ByteSpan], live: Iterable[list[int]]) -> bool:
        """A durable unit is back with the bytes `held`, and is to drop those of no `live` cell.

        Returns whether it lacks any. Their blocks are then lost.
        """
        wanted, present = defaultdict[int, list[Stretch]](list), defaultdict[int, list[Stretch]](list)
        for number, block, first, end in (stretch for cells in live for stretch in self._stretches(cells)):
            if block.unit == unit:
                wanted[number].append((block.offsets[first], block.offsets[end]))
        for number, begin, end in held:
            present[number].append((begin, end))
        lost = [number for number, spans in wanted.items() if _without(spans, present.get(number, []))]
        for number in lost:
            self._blocks[number].unit = ""
            del wanted[number]
        self.units[unit] = sum(end - begin for spans in present.values() for begin, end in spans)
        extra = [(number, *span) for number, spans in present.items() for span in _without(spans, wanted[number])]
        self._drops[unit] = Drop(extra, [])
        return bool(lost)

    def is_lost(self, cell: int) -> bool:
        return not self.block_of(cell).unit

    def _stretches(self, cells: Iterable[int]) -> Iterator[tuple[int, CellBlock, int, int]]:
        """(block number, block, first index, end index) of each stretch of neighbouring cells."""
        for start, stop in stretches(cells):
            number, first = divmod(start, 1 << _INDEX_BITS)
            yield number, self._blocks[number], first, first + stop - start


def cells_in(block: int, first: int, end: int) -> range:
    return range((block << _INDEX_BITS) + first, (block << _INDEX_BITS) + end)


def _without(spans: list[Stretch], holes: list[Stretch]) -> list[Stretch]:
    """What is left of `spans`. Neither list overlaps itself."""
    left, ahead = [], sorted(holes, reverse=True)
    for begin, end in sorted(spans):
        while ahead and ahead[-1][0] < end:
            start, stop = ahead[-1]
            if begin < start:
                left.append((begin, start))
            begin = max(begin, stop)
            if stop > end:
                break
            ahead.pop()
        if begin < end:
            left.append((begin, end))
    return left
