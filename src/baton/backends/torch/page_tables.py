"""Page tables that stay on the device. A reply's table changes once a page, and only then does it go up again."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch

from baton.backends.step import Span
from baton.backends.torch.batch import Integers, Layout, SpanArrays, StepRows, offsets
from baton.backends.torch.transfers import staged, upload


class PageTables:
    """A buffer for each of `rings`, which never moves, so that a graph can read it. Ring 0 has the pool's pages.

    New tables are written behind the old ones, in one copy. When there is no room left, all begins again at the front.
    That copy is queued behind the steps that still read the old tables.
    """

    def __init__(self, rings: Sequence[int], size: int, pool_pages: int, device: torch.device) -> None:
        self.size, self._rings, self._pool_pages, self._device = size, rings, pool_pages, device
        self.on_device = [torch.zeros(size, dtype=torch.int32, device=device) for _ in rings]
        self._on_host = [np.empty(size, np.int32) for _ in rings]
        self._end = 0
        self._tables: list[array[int]] = []  # of the present step. While they are held, no other has their ids
        self._keys = np.zeros((3, 0), np.int64)  # by span: its table's id and length, and its state
        self._begins = np.zeros(0, np.int64)  # by span

    def load(self, spans: Sequence[Span], arrays: SpanArrays) -> None:
        """Make these spans the present step. Their pages number at most `size`."""
        tables = [each if type(each := span.pages) is array else array("i", each) for span in spans]
        keys = np.zeros((3, len(spans)), np.int64)
        keys[0], keys[1] = np.fromiter(map(id, tables), np.int64, len(spans)), arrays.page_counts
        if any(self._rings):
            keys[2] = [span.state for span in spans]
        begins = self._find(keys)
        if (new := np.flatnonzero(begins < 0)).size:
            counts = arrays.page_counts[new]
            if self._end + counts.sum() > self.size:
                new, counts, self._end, self._tables = np.arange(len(spans)), arrays.page_counts, 0, []
            begins[new] = self._end + counts.cumsum() - counts
            self._append([tables[each] for each in new.tolist()], keys[2, new], counts)
        self._tables, self._keys, self._begins = tables, keys, begins

    def pack(self, arrays: SpanArrays, layout: Layout) -> list[Integers]:
        """The present step's rows, for each ring."""
        return [layout.pack(arrays, pages, self._begins) for pages in self._on_host]

    def batches(self, arrays: SpanArrays, layout: Layout) -> list[StepRows]:
        pairs = zip(self.pack(arrays, layout), self.on_device, strict=True)
        return [layout.view(upload(packed, self._device), pages) for packed, pages in pairs]

    def _find(self, keys: np.ndarray) -> np.ndarray:
        """Where each begins if the last step had it too, or else -1."""
        if not self._tables:
            return np.full(keys.shape[1], -1, np.int64)
        order = self._keys[0].argsort()
        nearest = order.take(self._keys[0].searchsorted(keys[0], sorter=order), mode="clip")
        return np.where((self._keys[:, nearest] == keys).all(axis=0), self._begins[nearest], -1)

    def _append(self, tables: "list[array[int]]", states: np.ndarray, counts: np.ndarray) -> None:
        pages = np.frombuffer(b"".join(tables), np.int32)
        if pages.min() < 0 or pages.max() >= self._pool_pages:
            raise ValueError("a span has a page outside the cache")
        room = slice(self._end, self._end + len(pages))
        for ring, on_host, on_device in zip(self._rings, self._on_host, self.on_device, strict=True):
            on_host[room] = np.repeat(states, counts) * ring + offsets(counts) % ring if ring else pages
            on_device[room].copy_(staged(on_host[room], self._device), non_blocking=True)
        self._end = room.stop
