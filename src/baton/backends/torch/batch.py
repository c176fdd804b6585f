"""A step's spans as one array of integers, so that a single copy takes them to the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.step import Span

LANES = 64  # of a tile. A lane is one token's one query head
SPLIT_TOKENS = 1024  # attention sums each run of so many positions by itself, and then folds the runs in order
SPARE_PARTS = 1024  # sums of one row over one split that a step may keep apart
FULL_TILES = 32  # are enough to occupy a card, so one with a larger share of the step's work is spread
_ALL_SPLITS = 1 << 20

Integers = NDArray[np.int32]


class SpanArrays(NamedTuple):
    tokens: NDArray[np.int64]  # of all spans, one after another
    starts: NDArray[np.int64]  # these three by span
    lengths: NDArray[np.int64]
    page_counts: NDArray[np.int64]

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "SpanArrays":
        tokens = [span.tokens for span in spans]
        return cls(
            np.fromiter(chain.from_iterable(tokens), np.int64),
            np.fromiter([span.start for span in spans], np.int64, len(spans)),
            np.fromiter(map(len, tokens), np.int64, len(spans)),
            np.fromiter([len(span.pages) for span in spans], np.int64, len(spans)),
        )


@dataclass(frozen=True)
class StepRows:
    """A tile is a few rows of one span, with some of the splits that they attend to. Padding rows have slot -1.

    A row's first tile folds the first `folded` splits into part `row`. Each later split s has a tile of its own, which
    fills part `parts[row] + s * strides[row]`. The parts are then folded in order, so `folded` changes no bit.
    """

    tokens: Tensor  # these six by row
    positions: Tensor
    slots: Tensor
    folded: Tensor
    parts: Tensor
    strides: Tensor  # the size of the row's tile, whose rows fill neighbouring parts
    tile_starts: Tensor  # these four by tile
    tile_sizes: Tensor
    tile_pages: Tensor  # where the span's pages begin in `pages`
    tile_splits: Tensor  # its first
    tile_count: Tensor  # one number. The tiles from there on are padding
    pages: Tensor


@dataclass(frozen=True)
class Layout:
    """Where a `StepRows` lies in the array. Tokens come first. Its pages lie elsewhere."""

    rows: int
    tile_tokens: int

    @property
    def size(self) -> int:
        return 10 * self._stride + 4 * SPARE_PARTS + 1

    def pack(self, spans: SpanArrays, pages: Integers, begins: NDArray[np.int64]) -> Integers:
        """`begins` says where each span's table lies in `pages`."""
        packed = np.zeros(self.size, np.int32)
        by_row, by_tile, count = self._sections(packed)
        within, lengths = offsets(spans.lengths), spans.lengths
        positions = spans.starts.repeat(lengths) + within
        tables = begins.repeat(lengths)
        slots = pages[tables + positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        by_row[2], by_row[3] = -1, _ALL_SPLITS
        by_row[:3, : len(within)] = spans.tokens, positions, slots

        starts = np.flatnonzero(within % self.tile_tokens == 0)
        sizes = np.minimum(lengths.repeat(lengths) - within, self.tile_tokens)[starts]
        by_tile[:3, : len(starts)] = starts, sizes, tables[starts]
        splits = positions[starts + sizes - 1] // SPLIT_TOKENS + 1
        tiles, parts = len(starts), 0
        long = np.flatnonzero(splits > max(splits.sum() / FULL_TILES, 1))
        for tile in sorted(long.tolist(), key=lambda tile: -splits[tile]):
            start, size, end = int(starts[tile]), int(sizes[tile]), int(splits[tile])
            if extra := min(end - 1, (SPARE_PARTS - parts) // size):
                by_row[3, start : start + size] = folded = end - extra
                by_row[4, start : start + size] = self.rows + parts + np.arange(size) - folded * size
                by_row[5, start : start + size] = size
                by_tile[:3, tiles : tiles + extra] = by_tile[:3, tile, None]
                by_tile[3, tiles : tiles + extra] = np.arange(folded, end)
                tiles, parts = tiles + extra, parts + extra * size
        count[0] = tiles
        return packed

    def view(self, packed: Tensor, pages: Tensor) -> StepRows:
        by_row, by_tile, count = self._sections(packed)
        return StepRows(*[*by_row[:, : self.rows], *by_tile, count, pages])

    @property
    def _stride(self) -> int:
        return self.rows + -self.rows % 4  # Triton compiles a kernel again for a pointer not aligned to 16 bytes

    def _sections(self, packed: Any) -> tuple[Any, Any, Any]:
        tiles, count = 6 * self._stride, 10 * self._stride + 4 * SPARE_PARTS
        by_row, by_tile = packed[:tiles].reshape(6, -1), packed[tiles:count].reshape(4, -1)
        return by_row, by_tile, packed[count : count + 1]


def offsets(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """0 up to each length, one after another."""
    within: NDArray[np.int64] = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    return within
