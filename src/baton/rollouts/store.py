"""A storage unit's memory: blocks of bytes, held in the buffers that they arrived in. It does no I/O."""

from bisect import bisect_right, insort
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from baton.request.errors import NotFound
from baton.rollouts.errors import NotStored

Bytes = NDArray[np.uint8]
Extent = tuple[int, Bytes]  # first byte, contents

_SHARED_BYTES = 8192  # ZeroMQ packs smaller frames into one buffer, which any of them would keep alive
_begin = itemgetter(0)


class MemoryStore:
    def __init__(self) -> None:
        self._blocks: dict[int, list[Extent]] = {}  # in order, and never overlapping
        self._abandoned: set[int] = set()

    @property
    def size(self) -> int:
        return sum(len(data) for extents in self._blocks.values() for _, data in extents)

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
