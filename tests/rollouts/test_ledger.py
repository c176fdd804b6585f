"""The ledger, samplers and store without I/O, against plain models under seeded random operations."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from baton.request.errors import InvalidRequest, NotFound, TooLarge
from baton.rollouts.errors import LeaseLost, NotStored, RowsMissing
from baton.rollouts.ledger import Capacity, Ledger
from baton.rollouts.ledger.rowset import RowSet, common
from baton.rollouts.messages import CellLayout, Clear, Column, Locate, Reserve, Take
from baton.rollouts.samplers import Group, balanced
from baton.rollouts.store import MemoryStore

GROUP = 3


class Bench:
    """A ledger wired straight to its stores."""

    def __init__(self, capacity=None, samplers=None):
        self.ledger = Ledger(capacity and Capacity(capacity), samplers)
        self.stores = {"a": MemoryStore(), "b": MemoryStore()}
        for unit in self.stores:
            self.ledger.add_unit(unit)

    def reserve(self, fields, owner=b"me", **options):
        columns = [Column(name, CellLayout("list"), *[list(map(len, cells))] * 2) for name, cells in fields.items()]
        reserved = self.ledger.reserve(owner, Reserve("p", columns, **options))
        for place in reserved.placements if reserved else ():
            data = np.frombuffer(b"".join(list(fields.values())[place.column]), np.uint8)
            self.stores[place.unit].write(place.block, 0, data[place.begin : place.end])
        return reserved

    def put(self, fields, **options):
        reserved = self.reserve(fields, **options)
        return reserved and self.ledger.commit(reserved.hold).rows

    def take(self, size, owner=b"me", task="t", fields=("x",), **options):
        return self.ledger.take(owner, Take("p", task, fields, size, **options))

    def read(self, runs):
        for run in runs:
            at = run.begin
            for size in run.column.sizes:
                yield b"".join(map(bytes, self.stores[run.unit].read(run.block, at, at + size)))
                at += size

    def drop(self):
        for unit, drop in self.ledger.take_drops().items():
            for span in drop.spans:
                self.stores[unit].drop(*span)
            self.ledger.space.dropped(unit, drop)
        return sum(store.size for store in self.stores.values())


@pytest.mark.parametrize("seed", range(25))
def test_random_operations_match_a_plain_table(seed):
    rng, bench = random.Random(seed), Bench(capacity=4000)
    ledger, table, group_of = bench.ledger, {}, {}
    reservations, leases, acknowledged = {}, {}, {"x": Counter(), "y": Counter()}  # a task is named for its field

    def cells(count):
        return [rng.randbytes(rng.randrange(20)) for _ in range(count)]

    def take(owner, task, **options):
        if located := bench.take(owner=owner, task=task, fields=[task], group=GROUP, **options):
            assert list(bench.read(located.runs[task])) == [table[row][task] for row in located.rows]
            assert set(Counter(group_of[row] for row in located.rows).values()) == {GROUP}
            held = {row for _, other, rows in leases.values() if other == task for row in rows}
            assert not set(located.rows) & (held | set(acknowledged[task]))
            leases[located.hold] = owner, task, located.rows
        return located

    def acknowledge(hold):
        _, task, rows = leases.pop(hold)
        ledger.acknowledge(hold)
        acknowledged[task].update(rows)

    for step in range(400):
        owner, action = rng.choice([b"1", b"2", b"3"]), rng.randrange(12)
        if action < 2:
            labels = [f"{step}-{index % 2}" for index in range(2 * GROUP)]  # two groups, interleaved
            fields = {"x": cells(len(labels))}
            if reserved := bench.reserve(fields, owner, groups=labels):
                reservations[reserved.hold] = owner, fields, labels, None
        elif action < 4 and table:
            rows = rng.sample(sorted(table), rng.randint(1, min(8, len(table))))
            fields = {"y": cells(len(rows))}
            if reserved := bench.reserve(fields, owner, rows=rows):
                reservations[reserved.hold] = owner, fields, None, rows
        elif action < 7 and reservations:
            hold = rng.choice(list(reservations))
            _, fields, labels, rows = reservations.pop(hold)
            if rows and not set(rows) <= set(table):
                with pytest.raises(RowsMissing):
                    ledger.commit(hold)
                continue
            rows = ledger.commit(hold).rows
            assert ledger.commit(hold).rows == rows  # repeated, as after a reconnection
            for index, row in enumerate(rows):
                if labels:
                    assert row not in group_of
                    table[row], group_of[row] = {}, labels[index]
                table[row] |= {name: values[index] for name, values in fields.items()}
        elif action < 9:
            ranks, sampler = rng.choice([(1, "sequential"), (2, "sequential"), (2, "balanced"), (2, "balanced")])
            take(owner, rng.choice("xy"), size=GROUP, ranks=ranks, rank=rng.randrange(ranks), sampler=sampler)
        elif action == 9 and leases:
            acknowledge(rng.choice(list(leases)))
        elif action == 10 and table and rng.random() < 0.5:
            doomed = group_of[rng.choice(sorted(table))]
            rows = [row for row in table if group_of[row] == doomed]
            ledger.clear(Clear("p", rows))
            table = {row: fields for row, fields in table.items() if row not in rows}
        elif action == 11 and rng.random() < 0.4:
            ledger.release_all(owner)
            for holds, end, error in (
                (leases, ledger.acknowledge, LeaseLost),
                (reservations, ledger.commit, NotStored),
            ):
                for hold in [hold for hold in holds if holds[hold][0] == owner]:
                    del holds[hold]
                    with pytest.raises(error):
                        end(hold)
        live = [cell for fields in table.values() for cell in fields.values()]
        reserved = [cell for _, fields, _, _ in reservations.values() for values in fields.values() for cell in values]
        assert bench.drop() == ledger.space.used == sum(map(len, live + reserved)) <= 4000

    for hold in list(leases):
        acknowledge(hold)
    while located := take(b"1", "x", size=GROUP):
        acknowledge(located.hold)
    assert table and all(acknowledged["x"][row] == 1 for row in table)
    assert acknowledged["y"] and set(acknowledged["y"].values()) == {1}
    assert list(bench.read(ledger.locate(Locate("p")).runs["x"])) == [table[row]["x"] for row in sorted(table)]


@pytest.mark.parametrize("seed", range(10))
def test_stages_that_run_ahead_cannot_deadlock_a_full_queue(seed):
    """Prompts are small, and each later stage adds far more, always as far ahead as it can."""
    rng, bench = random.Random(seed), Bench(capacity=20_000)
    stages = [("x", "response", 500), ("response", "logprobs", 200), ("logprobs", "reward", 8)]
    made, trained = 0, 0
    while trained < 300:
        before = made, trained, bench.drop()
        while made < 300 and bench.put({"x": [bytes(50)] * 2}):
            made += 2
        for needs, adds, size in stages:
            while located := bench.take(2, task=adds, fields=[needs]):
                if not bench.put({adds: [bytes(rng.randint(size // 2, size))] * 2}, rows=located.rows):
                    bench.ledger.release(located.hold)
                    break
                bench.ledger.acknowledge(located.hold)
                assert bench.drop() <= 20_000
        if located := bench.take(4, task="train", fields=["reward"]):
            bench.ledger.clear(Clear("p", located.rows))
            trained += 4
        assert (made, trained, bench.drop()) != before


def test_a_put_beyond_its_share_waits_only_if_there_is_something_to_wait_for():
    bench = Bench(capacity=100)
    rows = bench.put({"x": [bytes(60)]})
    assert bench.put({"x": [bytes(1)]}) is None
    with pytest.raises(TooLarge, match=r"41 bytes, on rows that hold 60 already.*100 bytes"):
        bench.put({"y": [bytes(41)]}, rows=rows)
    assert bench.put({"y": [bytes(40)]}, rows=rows) == rows


def test_racing_attempts_with_one_token_store_once():
    bench = Bench()
    first, second = (bench.reserve({"x": [b"abc"]}, token="once") for _ in range(2))
    assert bench.ledger.commit(second.hold).rows == bench.ledger.commit(first.hold).rows == [0]
    assert bench.drop() == 3


def test_a_grant_ends_with_its_owner_or_its_unit():
    bench, put = Bench(), Reserve("p", [Column("x", CellLayout("list"), [3], [3])])
    assert Bench(capacity=100).ledger.grant(b"me") is None
    dead, stale = bench.ledger.grant(b"dead"), bench.ledger.grant(b"me")
    assert bench.ledger.grant(b"me") is None
    bench.ledger.release_all(b"dead")
    assert dead.first_block in bench.ledger.take_drops()[dead.unit].abandoned
    bench.ledger.lose_unit(stale.unit)
    bench.ledger.add_unit(stale.unit)  # a new one at the same address
    for grant in (dead, stale):
        with pytest.raises(NotStored):
            bench.ledger.commit(grant.hold, put)
    assert bench.ledger.commit(bench.ledger.grant(b"me").hold, put).rows == [0]


def test_a_pin_keeps_cleared_bytes_readable():
    bench = Bench()
    bench.put({"x": [b"abc"]})
    pinned = bench.ledger.pin(b"saver")
    bench.ledger.clear(Clear("p"))
    assert bench.drop() == 3 and list(bench.read([pinned.runs[0][2]])) == [b"abc"]
    bench.ledger.release_all(b"saver")
    assert bench.drop() == 0


def test_a_rank_that_dies_gets_its_own_hand_again():
    bench = Bench()
    bench.put({"x": [b""] * 8})
    assert bench.take(2, b"old", rank=1, ranks=2).rows == [2, 3]
    bench.ledger.release_all(b"old")
    assert [bench.take(2, rank=rank, ranks=2).rows for rank in (0, 0, 1, 1)] == [[0, 1], [4, 5], [2, 3], [6, 7]]


@pytest.mark.parametrize(
    "answer", [lambda g: [[g[0], g[0]]], lambda g: [[g[0]._replace(rows=(9,))]], lambda g: [[]], lambda g: 1 / 0, list]
)
def test_a_faulty_sampler_is_an_error_and_leases_nothing(answer):
    bench = Bench(samplers={"mine": lambda ready, count, ranks: answer(list(ready))})
    bench.put({"x": [b"", b""]})
    with pytest.raises(InvalidRequest, match="the sampler 'mine'"):
        bench.take(2, sampler="mine")
    assert bench.take(2).rows == [0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_balanced_totals_differ_by_no_more_than_lengths_do(seed):
    rng = random.Random(seed)
    count, ranks = rng.randint(1, 8), rng.randint(1, 6)
    groups = [Group((row,), int(rng.paretovariate(1) * 10), None, (None,)) for row in range(count * ranks)]
    hands = balanced(iter(groups), count, ranks)
    totals, lengths = [sum(group.length for group in hand) for hand in hands], [group.length for group in groups]
    assert sorted(group for hand in hands for group in hand) == groups and {len(hand) for hand in hands} == {count}
    assert max(totals) - min(totals) <= max(lengths) - min(lengths)


def test_a_take_looks_only_at_the_rows_that_it_returns(monkeypatch):
    bench, looked = Bench(), []
    rows = bench.put({"x": [b""] * 50_000})
    bench.put({"y": [b""] * 100}, rows=rows[-100:])
    monkeypatch.setattr(bench.ledger.space, "length", lambda cell: looked.append(cell) or 1)
    assert bench.take(8, fields=["x", "y"], group=2).rows == rows[-100:-92]
    assert len(looked) == 16


@pytest.mark.parametrize("seed", range(5))
def test_row_sets_act_as_sets(seed):
    rng = random.Random(seed)
    a, b, c = ({rng.randrange(20_000) for _ in range(rng.choice([3, 5000]))} for _ in range(3))
    span = range(rng.randrange(5000), rng.randrange(5000, 20_000))
    rows = RowSet(a)
    rows.add(RowSet(span))
    rows.discard(RowSet(b))
    expected = (a | set(span)) - b
    assert list(rows) == sorted(expected) and len(rows) == len(expected)
    assert list(common(rows, RowSet(c))) == sorted(expected & c)
    assert all((row in rows) == (row in expected) for row in c)


@pytest.mark.parametrize("seed", range(10))
def test_a_store_holds_exactly_the_bytes_not_dropped(seed):
    rng, store = random.Random(seed), MemoryStore()
    data, present = np.frombuffer(rng.randbytes(300), np.uint8), defaultdict(lambda: True)
    for begin in rng.sample(range(0, 300, 50), 6):
        store.write(1, begin, data[begin : begin + 50])
    for _ in range(60):
        begin = rng.randrange(300)
        end = min(300, begin + rng.randrange(70))
        if rng.random() < 0.1:
            store.drop(1, begin, end)
            present.update(dict.fromkeys(range(begin, end), False))
        elif all(present[at] for at in range(begin, end)):
            assert b"".join(map(bytes, store.read(1, begin, end))) == data[begin:end].tobytes()
        else:
            with pytest.raises(NotFound):
                store.read(1, begin, end)
        assert store.size == sum(present[at] for at in range(300))
    store.abandon(1)
    with pytest.raises(NotStored):
        store.write(1, 0, data)
