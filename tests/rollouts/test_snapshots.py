import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from baton.request.errors import Conflict, InvalidRequest
from baton.rollouts import connect
from tests.rollouts.support import address, queue_server
from tests.support.servers import running

VERSION_1 = Path(__file__).with_name("snapshot-v1.zip")  # `populate`, saved by the first release


def populate(queue):
    data = {"ids": [np.arange(n) for n in range(6)], "score": np.arange(6, dtype=np.float32), "group": list("ababcc")}
    rows = queue.put("saved", data, keys=list("uvwxyz"), token="first")
    queue.put("saved", {"note": [{"ok": True}]}, rows=rows[-1:])
    queue.take("saved", "train", ["ids"], 2, group=2).ack()
    return queue.take("saved", "train", ["ids"], 2, group=2)


def check(queue):
    assert queue.get("saved", keys=["z"])["note"] == [{"ok": True}]
    assert queue.tokens("saved") == {"first"}
    with queue.take("saved", "train", ["ids", "score"], 6, group=2, min_size=2, timeout=0) as batch:
        assert batch.keys == list("vxyz")  # not what was consumed, but what was only leased
        assert [ids.tolist() for ids in batch["ids"]] == [list(range(n)) for n in (1, 3, 4, 5)]
        assert batch["score"].dtype == np.float32 and batch["score"].tolist() == [1, 3, 4, 5]
    assert queue.put("saved", {"score": [0]})[0] > max(batch.rows)


def test_a_snapshot_loads_into_another_number_of_units(queue, tmp_path):
    large = np.random.default_rng(0).random((9, 100_000))
    queue.put("large", {"x": large})
    with populate(queue):
        queue.save(tmp_path / "new" / "snapshot")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["snapshot"]
    with queue_server("--units", 3) as server, connect(address(server)) as other:
        other.load(tmp_path / "new" / "snapshot")
        assert other.status()["bytes"] == queue.status()["bytes"] and all(other.status()["units"].values())
        np.testing.assert_array_equal(other.get("large")["x"], large)
        check(other)


def test_the_first_format_still_loads_but_not_over_a_partition(queue):
    queue.load(VERSION_1)
    with pytest.raises(Conflict, match="has a partition 'saved' already"):
        queue.load(VERSION_1)
    check(queue)


def test_a_snapshot_loads_before_any_unit_is_up():
    with running("rollouts", "serve", ready=None) as server, connect(address(server), timeout=120) as queue:
        queue.load(VERSION_1)
        check(queue)


def test_a_snapshot_is_one_moment_of_a_changing_queue(queue, tmp_path):
    rows, stop = queue.put("p", {"a": np.zeros((4, 50_000)), "b": np.zeros(4)}), threading.Event()

    def change():
        turn = 0
        while not stop.is_set():
            turn += 1
            queue.put("p", {"a": np.full((4, 50_000), turn), "b": np.full(4, turn)}, rows=rows)

    with ThreadPoolExecutor() as pool:
        changing = pool.submit(change)
        try:
            for number in range(5):
                queue.save(tmp_path / str(number))
        finally:
            stop.set()
        changing.result()
    for number in range(5):
        queue.clear("p")
        queue.load(tmp_path / str(number))
        batch = queue.get("p")
        assert len({*np.unique(batch["a"]), *batch["b"]}) == 1


def test_a_damaged_or_newer_snapshot_loads_nothing(queue, tmp_path):
    queue.put("p", {"x": np.full((3, 10_000), 7, np.uint8)})
    queue.save(path := tmp_path / "snapshot")
    queue.clear("p")
    whole = path.read_bytes()
    for damaged in (b"", whole[:-100], whole.replace(b"\7" * 9, b"\7" * 8 + b"\6", 1), whole.replace(b'"x"', b'"y"')):
        path.write_bytes(damaged)
        with pytest.raises(InvalidRequest, match="damaged, or is not a snapshot"):
            queue.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", '{"version": 2}')
    with pytest.raises(InvalidRequest, match="version 2, and this Baton reads 1"):
        queue.load(path)
    assert queue.status()["partitions"] == {}
