"""A step's spans as one array of integers, so that a single copy takes them to the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.step import Span

TILE_TOKENS = 64
_COLUMNS = 6


@dataclass(frozen=True)
class Batch:
    """A tile is up to TILE_TOKENS rows of one span. Padding rows have slot -1, and padding tiles have no rows."""

    tokens: Tensor  # these three by row
    positions: Tensor
    slots: Tensor
    tile_starts: Tensor  # these three by tile
    tile_sizes: Tensor
    tile_pages: Tensor  # where the span's pages begin in `pages`
    pages: Tensor


@dataclass(frozen=True)
class Layout:
    """Where a `Batch` lies in the array. The pages come last, so their number moves nothing."""

    rows: int
    tiles: int

    @classmethod
    def fitting(cls, spans: Sequence[Span]) -> "Layout":
        lengths = [len(span.tokens) for span in spans]
        return cls(sum(lengths), sum(-(-length // TILE_TOKENS) for length in lengths))

    @property
    def _stride(self) -> int:
        return self.rows + -self.rows % 4  # Triton compiles a kernel again for a pointer not aligned to 16 bytes

    def size(self, pages: int) -> int:
        return _COLUMNS * self._stride + max(pages, 1)

    def pack(self, spans: Sequence[Span]) -> NDArray[np.int32]:
        tokens: list[int] = []
        positions: list[int] = []
        pages: list[int] = []
        row_pages: list[int] = []
        tiles: list[tuple[int, int, int]] = []
        for span in spans:
            count, end = len(span.tokens), span.start + len(span.tokens)
            tiles += [
                (len(tokens) + at, min(TILE_TOKENS, count - at), len(pages)) for at in range(0, count, TILE_TOKENS)
            ]
            tokens += span.tokens
            positions += range(span.start, end)
            row_pages += [len(pages)] * count
            pages += span.pages[: -(-end // PAGE_TOKENS)]
        packed = np.zeros(self.size(len(pages)), np.int32)
        columns, table = packed[: _COLUMNS * self._stride].reshape(_COLUMNS, -1), packed[_COLUMNS * self._stride :]
        table[: len(pages)] = pages
        page, offset = np.divmod(np.array(positions, np.int32), PAGE_TOKENS)
        columns[2] = -1
        columns[:3, : len(tokens)] = (
            tokens,
            positions,
            table[np.array(row_pages, np.int32) + page] * PAGE_TOKENS + offset,
        )
        columns[3:, : len(tiles)] = np.array(tiles, np.int32).reshape(-1, 3).T
        return packed

    def view(self, packed: Tensor) -> Batch:
        columns = packed[: _COLUMNS * self._stride].view(_COLUMNS, -1)
        tokens, positions, slots = columns[:3, : self.rows]
        starts, sizes, pages = columns[3:, : self.tiles]
        return Batch(tokens, positions, slots, starts, sizes, pages, packed[_COLUMNS * self._stride :])
