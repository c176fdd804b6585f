"""Page tables go to the device when they change, and a step always finds its own there."""

import random
from array import array

import numpy as np
import pytest

from baton.backends.step import PageCopy, Span, Step
from baton.backends.torch import executor as executing
from baton.backends.torch import graphs, page_tables
from baton.backends.torch.batch import Layout, SpanArrays
from baton.backends.torch.page_tables import PageTables
from tests.backends.torch.device import torch_backend
from tests.support.logits import executor_for, random_tokens
from tests.support.models import tiny_llama


def reply(pages, state=0):
    return Span([0], 16 * len(pages) - 1, pages, 1, state=state)


def load(tables, spans):
    """For each ring, each span's pages and slot as a kernel reads them."""
    arrays = SpanArrays.of(spans)
    tables.load(spans, arrays)
    return [
        [
            (rows.pages[begin : begin + len(span.pages)].tolist(), slot)
            for span, begin, slot in zip(spans, rows.tile_pages.tolist(), rows.slots.tolist(), strict=False)
        ]
        for rows in tables.batches(arrays, Layout(len(spans), 1))
    ]


def test_only_a_changed_table_goes_up(monkeypatch):
    sent, staged = [], page_tables.staged
    monkeypatch.setattr(page_tables, "staged", lambda pages, to: sent.append(pages.tolist()) or staged(pages, to))
    tables = PageTables([0], 100, 10, torch_backend().device)
    first, second = array("i", [1, 2]), array("i", [3])
    for step in [(first, second), (second, first), (first, second + array("i", [4])), (first,)]:
        load(tables, [*map(reply, step)])
    assert sent == [[1, 2, 3], [3, 4]]


@pytest.mark.parametrize("seed", range(5))
def test_each_step_finds_its_tables_as_they_grow_move_and_fill_the_buffer(seed):
    rng, tables = random.Random(seed), PageTables([0, 3], 40, 50, torch_backend().device)
    live = [reply(array("i", [index]), index) for index in range(6)]
    for _ in range(200):
        index, page = rng.randrange(6), rng.randrange(50)
        pages, state = live[index].pages, live[index].state
        match rng.randrange(5) if len(pages) < 6 else 0:
            case 0:
                live[index] = reply(array("i", [page]), state)
            case 1:
                live[index] = reply(pages + array("i", [page]), state)
            case 2:
                pages.append(page)
                live[index] = reply(pages, state)
            case 3:
                live[index] = reply(pages, rng.randrange(8))
            case 4:  # refused, which must not spoil what is there
                with pytest.raises(ValueError, match="outside the cache"):
                    load(tables, [*live[1:], reply(array("i", [page, rng.choice([-1, 50])]))])
        spans = rng.sample(live, rng.randint(1, 6))
        in_pool = [list(span.pages) for span in spans]
        in_ring = [[3 * span.state + at % 3 for at in range(len(span.pages))] for span in spans]
        assert load(tables, spans) == [[(each, 16 * each[-1] + 15) for each in ring] for ring in (in_pool, in_ring)]


def test_a_step_with_more_pages_than_the_buffer_holds_runs_without_a_graph(monkeypatch):
    monkeypatch.setattr(graphs, "SIZES", (4,))
    monkeypatch.setattr(executing, "SIZES", (1,))  # room for one table of the pool's 64 pages
    direct, recorded = (executor_for(tiny_llama(), torch_backend()) for _ in range(2))
    replays = []
    recorded.prepare(lambda run: lambda: replays.append(1) or run())
    small = [Span([n], 0, array("i", [n]), 1) for n in (1, 2)]
    large = [Span([n], 0, array("i", [n] * 40), 1) for n in (1, 2)]
    expected = direct.logits(small)
    assert all(np.array_equal(recorded.logits(spans), expected) for spans in (small, large, small))
    assert len(replays) == 2


def test_a_step_with_a_bad_page_makes_none_of_its_copies():
    executor, tokens = executor_for(tiny_llama(), torch_backend()), random_tokens(32)
    executor.logits([Span(tokens[:16], 0, [0], 0), Span(tokens[16:], 0, [1], 0)])
    expected = executor.logits([Span([3], 16, [0, 2], 1)])
    with pytest.raises(ValueError, match="outside the cache"):
        executor.run(Step([Span([3], 0, [64], 1)], before=[PageCopy(1, 0)]))
    assert np.array_equal(executor.logits([Span([3], 16, [0, 2], 1)]), expected)
