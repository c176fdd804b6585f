"""Rows move in blocks of 8 tokens by 8 elements, and one token at a time takes none of those."""

import numpy as np
import pytest

from baton.backends.cpu.cache import CpuCache
from baton.backends.layer_cache import CacheShape, FullKV

PAGES = [3, 0, 2]


@pytest.mark.parametrize(("begin", "end"), [(0, 48), (3, 43), (8, 16), (5, 12)])
def test_a_run_of_rows_lies_where_single_rows_do(begin, end):
    cache = CpuCache(CacheShape((FullKV(2, 64), FullKV(1, 20), FullKV(3, 6))), 4, 0, 128)
    rows, newer = np.random.default_rng(0).integers(256, size=(2, 48, cache.token_bytes), dtype=np.uint8)
    for at in range(48):
        cache.write(PAGES, at, rows[at : at + 1])
    assert np.array_equal(cache.read(PAGES, begin, end), rows[begin:end])
    rows[begin:end] = newer[begin:end]
    cache.write(PAGES, begin, newer[begin:end])
    assert np.array_equal(np.concatenate([cache.read(PAGES, at, at + 1) for at in range(48)]), rows)
