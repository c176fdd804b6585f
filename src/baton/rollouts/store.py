"""A storage unit's memory: blocks of bytes, held in the buffers that they arrived in."""

import math
import time
from bisect import bisect_right, insort
from operator import itemgetter

from baton.request.errors import NotFound
from baton.rollouts.errors import NotStored
from baton.rollouts.heap import KEEP_SECONDS, return_free_memory
from baton.rollouts.messages import Bytes, ByteSpan, Drop, Piece

Extent = tuple[int, Bytes]  # first byte, contents

_SHARED_BYTES = 8192  # ZeroMQ packs smaller frames into one buffer, which any of them would keep alive
_begin = itemgetter(0)


class MemoryStore:
    """It joins a ledger once, empty."""

    epoch, damaged, is_untidy = 0, False, False

    def __init__(self) -> None:
        self._blocks: dict[int, list[Extent]] = {}  # in order, and never overlapping
        self._abandoned: set[int] = set()
        self._return_at = math.inf

    @property
    def size(self) -> int:
        return sum(len(data) for extents in self._blocks.values() for _, data in extents)

    def spans(self) -> list[ByteSpan]:
        return []

    def joined(self, epoch: int, first_block: int) -> None:
        pass

    def write_all(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self.write(*piece)

    def drop_all(self, drop: Drop) -> None:
        for block in drop.abandoned:
            self.abandon(block)
        for span in drop.spans:
            self.drop(*span)
        self._return_at = time.monotonic() + KEEP_SECONDS

    def tidy(self) -> None:
        if time.monotonic() > self._return_at:
            return_free_memory()
            self._return_at = math.inf

    def close(self) -> None:
        pass

    def write(self, block: int, begin: int, data: Bytes) -> None:
        if block in self._abandoned:
            raise NotStored("nothing was stored: the put's reservation has ended")
        extent = begin, data.copy() if len(data) < _SHARED_BYTES else data
        insort(self._blocks.setdefault(block, []), extent, key=_begin)

    def read(self, block: int, begin: int, end: int) -> list[Bytes]:
        extents = self._blocks.get(block, [])
        pieces = [
            data[max(begin - start, 0) : end - start] for start, data in extents[self._overlap(extents, begin, end)]
        ]
        if sum(map(len, pieces)) != end - begin:
            raise NotFound("the storage unit no longer holds these cells")
        return pieces

    def drop(self, block: int, begin: int, end: int) -> None:
        """What is left of a buffer is copied, so that the dropped bytes are really freed."""
        extents = self._blocks.get(block, [])
        overlap, kept = self._overlap(extents, begin, end), []
        for start, data in extents[overlap]:
            if start < begin:
                kept.append((start, data[: begin - start].copy()))
            if end < start + len(data):
                kept.append((end, data[end - start :].copy()))
        extents[overlap] = kept
        if not extents:
            self._blocks.pop(block, None)

    def abandon(self, block: int) -> None:
        self._abandoned.add(block)
        self._blocks.pop(block, None)

    @staticmethod
    def _overlap(extents: list[Extent], begin: int, end: int) -> slice:
        first = bisect_right(extents, begin, key=lambda extent: extent[0] + len(extent[1]))
        return slice(first, bisect_right(extents, end - 1, key=_begin) if begin < end else first)
