"""The journal and the disk store in this process, reopened at seeded random moments."""

import contextlib
import random

import msgspec
import numpy as np
import pytest

from baton.request.errors import BatonError, NotFound, SetupError
from baton.rollouts import disk_store, journal
from baton.rollouts.disk_store import DiskStore
from baton.rollouts.errors import LeaseLost, NotStored
from baton.rollouts.journal import Journal
from baton.rollouts.messages import CellLayout, Clear, Column, Drop, Locate, Reserve, Take


def reserve(ledger, rng, count, field="x", partition="p", **options):
    sizes = [rng.randrange(9) for _ in range(count)]
    return ledger.reserve(b"me", Reserve(partition, [Column(field, CellLayout("list"), sizes, sizes)], **options))


def everything(ledger):
    state = ledger.state()
    blocks, places = {block.number: block for block in state.blocks}, state.next_places.items()
    return msgspec.structs.replace(state, blocks=blocks, next_places={name: dict(each) for name, each in places})


@pytest.mark.parametrize("seed", range(6))
def test_a_reopened_ledger_is_the_ledger_that_was_closed(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_TIDY_SECONDS", 0)
    monkeypatch.setattr(
        journal, "_SLACK_BYTES", [1 << 30, 0, -(1 << 30)][seed % 3]
    )  # never, at times or always a state
    rng, leases, held, before = random.Random(seed), [], [], None
    for _ in range(5):
        with contextlib.closing(Journal(tmp_path, None, {})) as opened:
            ledger = opened.ledger
            assert before is None or (everything(ledger), ledger.status()) == before
            ledger.add_unit("u", "here", held)
            ledger.greet(b"me", b"name", leases)
            assert before is None or ledger.status() == before[1]
            for step in range(100):
                name, action = rng.choice("ppq"), rng.randrange(10)
                rows = ledger.locate(Locate(name)).rows if name in ledger.status().partitions else []
                some = rng.sample(rows, min(len(rows), 3))
                if action < 3:
                    keys = rng.choice([None, [str(key) for key in rng.sample(range(30), 4)]])
                    options = {"keys": keys, "groups": rng.choice([None, [1, "b", 1, "b"]]), "token": f"{rng.random()}"}
                    ledger.commit(reserve(ledger, rng, 4, "x", name, **options).hold)
                elif action == 3 and some:
                    ledger.commit(reserve(ledger, rng, len(some), rng.choice("xy"), name, rows=some).hold)
                elif action < 7:
                    ranks = rng.choice([1, 2, 2, 2])
                    take = Take(name, rng.choice("st"), ["x"], 2, group=2, rank=step % ranks, ranks=ranks)
                    leases += [located.hold] if (located := ledger.take(b"me", take)) else []
                elif action < 9 and leases:
                    rng.choice([ledger.acknowledge, ledger.release])(leases.pop(rng.randrange(len(leases))))
                elif action == 9:
                    ledger.clear(Clear(name, some if rng.random() < 0.9 else None))
                assert opened.flush()
                opened.tidy()
            for unit, drop in ledger.take_drops().items():
                ledger.space.dropped(unit, drop)
            before = everything(ledger), ledger.status()
            pinned = ledger.pin(b"saver").runs
            held = [(run.block, run.begin, run.begin + sum(run.column.sizes)) for _, _, run in pinned]


def test_words_repeated_after_a_restart_get_the_true_answer(tmp_path):
    rng = random.Random(0)
    with contextlib.closing(Journal(tmp_path, None, {})) as opened:
        ledger = opened.ledger
        ledger.add_unit("u", "here")
        ledger.greet(b"me", b"name", [])
        stored, unfinished = (reserve(ledger, rng, 4).hold for _ in range(2))
        rows = ledger.commit(stored).rows
        known, unknown, ended = (ledger.take(b"me", Take("p", "t", ["x"], 1)).hold for _ in range(3))
        ledger.acknowledge(ended)
        opened.flush()
    for _ in range(2):
        with contextlib.closing(Journal(tmp_path, None, {})) as opened:
            ledger = opened.ledger
            ledger.greet(b"new connection", b"name", [known, ended])
            assert ledger.commit(stored).rows == rows
            with pytest.raises(NotStored):
                ledger.commit(unfinished)
            with pytest.raises(LeaseLost):
                ledger.acknowledge(unknown)
            ledger.acknowledge(ended)
            ledger.acknowledge(known)
            assert ledger.state().partitions[0].consumed == {"t": [0, 2]}
            opened.flush()


def test_the_journal_shrinks_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_TIDY_SECONDS", 0)
    rng, sizes = random.Random(0), []
    with contextlib.closing(Journal(tmp_path, None, {})) as opened:
        opened.ledger.add_unit("u", "here")
        for _ in range(20):
            opened.ledger.commit(
                reserve(opened.ledger, rng, 100, keys=[f"{rng.random():0500}" for _ in range(100)]).hold
            )
        for _ in range(2):
            opened.flush(), opened.tidy(), opened.tidy()
            sizes.append(sum(path.stat().st_size for path in tmp_path.glob("ledger.*")))
            opened.ledger.clear(Clear("p"))
    assert sizes[0] > 1_000_000 and sizes[1] < 50_000


def test_a_garbled_change_gives_a_clear_error_or_a_ledger(tmp_path):
    rng = random.Random(0)
    with contextlib.closing(Journal(tmp_path, None, {})) as opened:
        ledger = opened.ledger
        ledger.add_unit("u", "here")
        ledger.commit(reserve(ledger, rng, 4, keys=list("abcd")).hold)
        ledger.acknowledge(ledger.take(b"me", Take("p", "t", ["x"], 1, ranks=2)).hold)
        body, refused = msgspec.msgpack.encode([ledger.state(), *ledger.changes]), 0
        for _ in range(300):
            garbled = bytearray(body)
            garbled[rng.randrange(len(body))] = rng.randrange(256)
            try:
                journal.rebuild(tmp_path, [bytes(garbled)], None, {}, 2)
            except BatonError as error:
                refused += 1
                assert isinstance(error, SetupError) and "is damaged" in error.message
    assert refused > 50


@pytest.mark.parametrize("seed", range(4))
def test_a_disk_store_holds_exactly_the_bytes_not_dropped(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_store, "_FILE_BYTES", 40)
    monkeypatch.setattr(disk_store, "_SETTLE_SECONDS", 0)
    rng, store, drops = random.Random(seed), DiskStore(tmp_path), []
    data, present = np.frombuffer(rng.randbytes(600), np.uint8), np.ones(600, bool)
    store.write_all([(1, begin, data[begin:end]) for begin, end in ((230, 600), (0, 200), (200, 230))])
    for _ in range(150):
        begin, action = rng.randrange(600), rng.random()
        end = min(600, begin + rng.randrange(60))
        if action < 0.2:
            drops.append((1, begin, end))
            store.drop_all(Drop(drops[-1:], []))
            present[begin:end] = False
            store.tidy()
        elif action < 0.25:
            store.close()
            store = DiskStore(tmp_path)
            store.drop_all(Drop(drops, []))  # as the ledger does when the unit joins
        elif present[begin:end].all():
            assert b"".join(map(bytes, store.read(1, begin, end))) == data[begin:end].tobytes()
        else:
            with pytest.raises(NotFound):
                store.read(1, begin, end)
        assert [at for _, low, high in store.spans() for at in range(low, high)] == np.flatnonzero(present).tolist()
    while store.is_untidy:
        store.tidy()
    assert sum(path.stat().st_size for path in tmp_path.glob("1-*")) <= 2 * present.sum() < 600
    store.drop_all(Drop([], [1]))
    store.joined(5, 2)
    with pytest.raises(NotStored):
        store.write_all([(1, 0, data)])
    store.close()
    assert not list(tmp_path.glob("1-*")) and DiskStore(tmp_path).spans() == []
