"""The core's cache, as bytes."""

from collections.abc import Sequence

import numpy as np

from baton.backends.base import Bytes
from baton.backends.cpu import _core
from baton.backends.layer_cache import CacheShape, LayerCache, Recurrent, WindowKV


class CpuCache:
    def __init__(self, shape: CacheShape, pages: int, states: int, longest_span: int) -> None:
        self.core = _core.Cache([_sizes(layer, longest_span) for layer in shape.layers], pages, states)
        self.token_bytes = shape.token_bytes
        self.state_bytes = self.core.state_bytes

    def read(self, pages: Sequence[int], begin: int, end: int) -> Bytes:
        rows = np.empty((end - begin, self.token_bytes // 2), np.uint16)
        self.core.read(pages, begin, rows)
        return rows.view(np.uint8)

    def write(self, pages: Sequence[int], begin: int, rows: Bytes) -> None:
        self.core.write(pages, begin, np.require(np.ascontiguousarray(rows).view(np.uint16), requirements=["A"]))

    def read_state(self, state: int, begin: int, end: int) -> Bytes:
        return self.core.state(state)[begin:end].copy()

    def write_state(self, state: int, begin: int, data: Bytes) -> None:
        self.core.state(state)[begin : begin + len(data)] = data


def _sizes(layer: LayerCache, longest_span: int) -> tuple[int, int, int, int]:
    if isinstance(layer, Recurrent):
        return 0, 0, 0, layer.floats
    return layer.heads, layer.head_size, layer.ring_pages(longest_span) if isinstance(layer, WindowKV) else 0, 0
