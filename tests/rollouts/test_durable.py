"""A queue with `--data`, whose processes are killed and whose disk fills up or is damaged."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from baton.request.errors import SetupError, Unavailable
from baton.rollouts import RowsLost, connect
from baton.rollouts.disk_store import DiskStore
from baton.rollouts.journal import Journal
from tests.rollouts.support import address, queue_server
from tests.rollouts.test_snapshots import VERSION_1 as SNAPSHOT
from tests.rollouts.test_snapshots import check
from tests.support.servers import is_gone, wait_for

VERSION_1 = Path(__file__).with_name("data-v1.zip")  # the folder of a killed queue: see its test
LARGE = np.arange(8 << 16).reshape(8, -1)  # 4 MiB, so it is spread over two units


def used(folder):
    with contextlib.suppress(FileNotFoundError):  # a unit is deleting
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return used(folder)


def kill_all(server):
    workers = server.workers().values()
    os.killpg(server.process.pid, signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, workers)))


def test_puts_acknowledgements_and_leases_outlive_each_part_and_then_all(tmp_path):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(queue_server("--data", tmp_path, "--units", 2))
        queue, pool = stack.enter_context(connect(address(server))), stack.enter_context(ThreadPoolExecutor())
        queue.load(SNAPSHOT)
        rows = queue.put("p", {"x": LARGE, "note": list("abcdefgh")}, token="first")
        queue.take("p", "t", ["x"], 2).ack()
        held = queue.take("p", "t", ["x"], 1, rank=0, ranks=2)
        waiting = pool.submit(queue.take, "p", "other", ["reward"], 8)

        server.workers()["unit-0"].kill()
        np.testing.assert_array_equal(queue.get("p")["x"], LARGE)
        server.workers()["ledger"].kill()
        queue.put("p", {"reward": np.arange(8)}, rows=rows)
        waiting.result(120).ack()
        kill_all(server)
        server = stack.enter_context(queue_server("--data", tmp_path, port=server.port))  # and finds its second unit

        assert queue.take("p", "t", ["x"], 1, rank=1, ranks=2, timeout=0).rows == rows[3:4]
        held.ack()
        assert queue.status()["partitions"]["p"]["tasks"] == {
            "t": {"waiting": 4, "leased": 1, "consumed": 3},
            "other": {"waiting": 0, "leased": 0, "consumed": 8},
        }
        assert queue.put("p", {"x": LARGE}, token="first") == rows
        batch = queue.get("p")
        np.testing.assert_array_equal(batch["x"], LARGE)
        assert (batch.rows, batch["note"], batch["reward"].tolist()) == (rows, list("abcdefgh"), list(range(8)))
        check(queue)

        peak = used(tmp_path / "unit-0") + used(tmp_path / "unit-1")
        queue.clear("p", rows[:3] + rows[5:])
        wait_for(lambda: used(tmp_path / "unit-0") + used(tmp_path / "unit-1") < 0.3 * peak, what="rewritten files")
        np.testing.assert_array_equal(queue.get("p")["x"], LARGE[3:5])

        with pytest.raises(SetupError, match="another queue is using"):
            Journal(tmp_path, None, {})


def test_what_a_power_cut_takes_is_named_and_never_served(tmp_path):
    data, older = tmp_path / "data", tmp_path / "older"
    with queue_server("--data", data) as server, connect(address(server)) as early:
        rows = [early.put("p", {"x": LARGE[index : index + 1]})[0] for index in range(3)]
        shutil.copytree(data, older)  # what had reached the disk
        early.put("p", {"x": LARGE[3:]})
        kill_all(server)
        for path in data.glob("ledger.*"):
            shutil.copyfile(older / path.name, path)
        cut, zeroed, *_ = sorted((data / "unit-0").glob("*-*-*-*"))
        os.truncate(cut, 4096)
        zeroed.write_bytes(bytes(zeroed.stat().st_size))

        with queue_server("--data", data, port=server.port), connect(address(server)) as queue:
            with pytest.raises(Unavailable, match="has lost its latest changes"):
                early.status()
            for row in rows[:2]:
                with pytest.raises(RowsLost, match=f"row {row} of partition 'p'"):
                    queue.get("p", [row])
            wait_for(lambda: queue.status()["partitions"]["p"]["lost"] == rows[:2])
            np.testing.assert_array_equal(queue.get("p", rows[2:])["x"], LARGE[2:3])
            assert queue.status()["bytes"] == LARGE[2].nbytes and len(list((data / "unit-0").glob("*-*-*-*"))) == 1


def fill_a_small_disk(folder):
    """Runs in a mount namespace, where `folder` has 32 MiB."""
    block = {"x": np.ones((1, 1 << 20), np.uint8)}
    with (
        queue_server("--data", folder / "q") as server,
        connect(address(server)) as queue,
        ThreadPoolExecutor() as pool,
    ):
        rows = []
        with pytest.raises(TimeoutError, match=r"the disk of .*unit-0 is full"):
            for _ in range(32):
                rows += queue.put("p", block, timeout=0.05)
        assert len(rows) > 16 and queue.status()["bytes"] == len(rows) << 20
        with pytest.raises(OSError, match="No space"):  # something else takes the rest
            (folder / "other").write_bytes(bytes(32 << 20))
        for _ in rows:
            queue.take("p", "t", ["x"], 1, timeout=30).ack()
        server.workers()["ledger"].kill()
        with pytest.raises(TimeoutError, match=r"the disk of .* is full"):
            queue.put("p", block, timeout=0.05)
        blocked = pool.submit(queue.put, "p", block)
        assert queue.status()["partitions"]["p"]["tasks"]["t"]["consumed"] == len(rows) and not blocked.done()
        queue.clear("p", rows)
        assert blocked.result(60) == [len(rows)] and queue.get("p")["x"].all()


def test_a_full_disk_holds_puts_back_and_can_be_cleared(tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size=32m none {tmp_path} && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    script = f"from tests.rollouts.test_durable import *; fill_a_small_disk(Path({str(tmp_path)!r}))"
    subprocess.run([*mounted, sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True, timeout=240)


def test_the_first_format_still_opens(tmp_path):
    """It has a state and, after that, each kind of change. Its client was killed with a lease in hand."""
    with zipfile.ZipFile(VERSION_1) as archive:
        archive.extractall(tmp_path)
    with queue_server("--data", tmp_path) as server, connect(address(server)) as queue:
        check(queue)
        batch = queue.get("p")
        assert (batch.rows, batch.keys, batch["reward"]) == ([1, 2, 3, 4, 5], list("bcdef"), [1.5] * 5)
        np.testing.assert_array_equal(batch["x"], np.arange(1, 6)[:, None].repeat(4096, 1))
        assert queue.tokens("p") == {"first"} and queue.put("gone", {"x": [0]}) == [3]
        assert queue.take("p", "t", ["x"], 1, rank=1, ranks=2, timeout=0).rows == [3]
        assert queue.take("p", "t", ["x"], 1, rank=0, ranks=2, timeout=0).rows == [4]
        wait_for(lambda: queue.status()["partitions"]["p"]["tasks"]["t"]["leased"] == 2, what="the dead client's lease")
        assert queue.take("p", "t", ["x"], 1, rank=0, ranks=2, timeout=0).rows == [2]


def test_a_folder_that_cannot_be_used_is_refused_in_one_line(tmp_path):
    def refused(message, name="ledger.sqlite", script=None, content=None):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        Journal(folder, None, {}).close()
        if content:
            (folder / name).write_bytes(content)
        else:
            with contextlib.closing(sqlite3.connect(folder / name)) as database:
                database.executescript(script)
        with pytest.raises(SetupError, match=message):
            Journal(folder, None, {})

    refused("format version 2, and this Baton reads 1", script="PRAGMA user_version = 2")
    refused("not a file of Baton's queue", script="PRAGMA application_id = 0")
    refused("ledger.sqlite is damaged", script="INSERT INTO changes VALUES (1, x'91')")
    refused("not a database", content=b"notes " * 100)
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"cannot use .*file: File exists"):
        Journal(tmp_path / "file", None, {})
    with pytest.raises(SetupError, match="is missing; bring it back"):
        DiskStore(tmp_path / "unit-7")
