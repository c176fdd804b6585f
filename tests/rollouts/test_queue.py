"""The clients against a real queue with two units."""

import asyncio
import json
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from baton.request.errors import InvalidRequest, NotFound
from baton.rollouts import RowsMissing, background, connect, connect_async
from tests.rollouts.support import address, queue_server
from tests.support.servers import run_baton, wait_for


def taken(queue, size, task="t", fields=("x",), timeout=30, **options):
    with queue.take("p", task, fields, size, timeout=timeout, **options) as batch:
        return batch.rows


def test_the_manuals_first_example_runs(queue, capsys):
    page = (Path(__file__).parents[2] / "docs" / "rollouts.md").read_text("utf-8")
    exec(page.split("```python")[1].split("```")[0].replace("tcp://127.0.0.1:7000", queue.address), {})
    assert capsys.readouterr().out.endswith(" 63] (64, 512)\n")


def test_rows_are_ready_once_they_have_every_field(queue):
    ids, rewards = np.arange(24).reshape(6, 4), np.linspace(0, 1, 4)
    rows = queue.put("p", {"input_ids": ids})
    queue.put("p", {"reward": rewards}, rows=np.array(rows[:1:-1]))
    with pytest.raises(TimeoutError, match="task 'train' needs 5 rows of 'p'; 4 are ready"):
        queue.take("p", task="train", fields=["input_ids", "reward"], size=5, timeout=0.05)
    with queue.take("p", task="train", fields=["input_ids", "reward"], size=4, timeout=30) as batch:
        assert batch.rows == rows[2:] and len(batch) == 4
        np.testing.assert_array_equal(batch["input_ids"], ids[2:])
        np.testing.assert_array_equal(batch["reward"], rewards[::-1])
        assert queue.status()["partitions"]["p"] == {
            "rows": 6,
            "ready": {"input_ids": 6, "reward": 4},
            "lost": [],
            "tasks": {"train": {"waiting": 2, "leased": 4, "consumed": 0}},
        }
    assert taken(queue, 6, "other", ["input_ids"]) == rows
    assert taken(queue, 6, "train", ["input_ids"], min_size=1) == rows[:2]
    queue.clear("p")
    assert (queue.status()["bytes"], queue.status()["partitions"]) == (0, {})


def test_a_take_waits_for_a_put_from_another_thread(queue):
    queue.put("p", {"x": [0]})
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(taken, queue, 2)
        wait_for(lambda: queue.status()["partitions"]["p"]["tasks"])
        queue.put("p", {"x": [1]})
        assert queue.get("p", waiting.result())["x"] == [0, 1]


def test_rows_come_back_after_an_error_or_a_close_but_not_after_a_clean_exit(queue):
    rows = queue.put("p", {"x": np.arange(4)})
    with pytest.raises(ZeroDivisionError), queue.take("p", "t", ["x"], 4):
        raise ZeroDivisionError
    with connect(queue.address) as other:
        assert other.take("p", "t", ["x"], 4, timeout=0).rows == rows
    assert taken(queue, 4) == rows
    with pytest.raises(TimeoutError):
        taken(queue, 1, timeout=0)


def test_a_large_put_is_spread_over_the_units_and_read_in_any_order(queue):
    data = np.random.default_rng(0).integers(0, 255, (7, 1_500_001), np.uint8)
    rows = queue.put("p", {"x": data})
    assert all(queue.status()["units"].values())
    queue.clear("p", [rows[1], rows[4]])
    order = [6, 0, 3, 3, 2, 5]
    np.testing.assert_array_equal(queue.get("p", [rows[index] for index in order])["x"], data[order])
    assert queue.status()["bytes"] == 5 * 1_500_001


def test_keys_name_rows_and_a_repeated_put_adds_none(queue):
    rows = queue.put("p", {"x": [1, 2]}, keys=["a", "b"])
    again = queue.put("p", {"x": [20, 30]}, keys=["b", "c"])
    assert again[0] == rows[1]
    batch = queue.get("p", keys=["c", "a", "b"])
    assert (batch["x"], batch.keys) == ([30, 1, 20], ["c", "a", "b"])
    queue.clear("p", keys=["a"])
    with pytest.raises(NotFound, match="no row with the key 'a'"):
        queue.get("p", keys=["a"])


def test_a_token_is_stored_once_even_after_its_rows_are_gone(queue):
    rows = queue.put("p", {"x": [1, 2]}, token="first")
    queue.clear("p", rows)
    assert queue.put("p", {"x": [1, 2]}, token="first") == rows
    assert queue.status()["partitions"]["p"]["rows"] == 0 and queue.tokens("p") == {"first"}


def test_old_row_numbers_never_meet_new_rows(queue):
    old = queue.put("p", {"x": [1, 2]})
    queue.clear("p")
    queue.put("p", {"x": [3, 4]})
    with pytest.raises(RowsMissing, match=f"rows {old[0]}-{old[1]} of partition 'p'") as caught:
        queue.put("p", {"reward": [0.0, 1.0]}, rows=old)
    assert caught.value.rows == old


def test_groups_are_successive_rows_unless_a_group_field_says_otherwise(queue):
    rows = queue.put("p", {"x": np.arange(6)})
    queue.put("p", {"y": np.arange(5)}, rows=rows[1:])
    assert taken(queue, 2, fields=["y"], group=2) == rows[2:4]
    queue.clear("p")
    rows = [queue.put("p", {"x": [0], "group": [label]})[0] for label in "abcba"]
    assert taken(queue, 4, group=2) == [rows[1], rows[3], rows[0], rows[4]]


def test_samplers_deal_by_rank_by_length_and_by_a_users_rule(queue):
    rows = queue.put("p", {"x": [np.zeros(length) for length in (9, 8, 1, 2)]})
    assert [taken(queue, 2, "plain", rank=rank, ranks=2) for rank in (1, 0)] == [rows[2:], rows[:2]]
    even = [taken(queue, 2, "even", rank=rank, ranks=2, sampler="balanced") for rank in (0, 1)]
    assert even == [rows[::2], rows[1::2]]
    assert taken(queue, 3, "own", sampler="longest_first") == [rows[0], rows[1], rows[3]]


def test_another_process_fetches_a_batch_from_its_metadata(queue):
    queue.put("p", {"x": np.arange(5), "y": list("abcde")})
    script = "import json, pickle, sys; print(pickle.load(sys.stdin.buffer).get(**json.loads(sys.argv[1])).data)"
    with queue.take("p", "t", ["y"], 3, fetch=False) as batch:
        assert batch.data == {}
        command = [sys.executable, "-c", script, json.dumps(batch.meta)]
        assert subprocess.check_output(command, input=pickle.dumps(queue)) == b"{'y': ['a', 'b', 'c']}\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: q.put("p", {}), "at least one field"),
        (lambda q: q.put("p", [1]), "a dict or a TensorDict"),
        (lambda q: q.put("p", {"x": "text"}), "'x' is a str"),
        (lambda q: q.put("p", {"x": np.float32(1)}), "'x' has no axes"),
        (lambda q: q.put("p", {"x": [object()]}), "field 'x': cannot encode"),
        (lambda q: q.put("p", {"x": [1], "y": [1, 2]}), "'x' has 1 rows but 'y' has 2"),
        (lambda q: q.put("p", {"x": [1]}, rows=[0, 1]), "`rows` has 2 entries"),
        (lambda q: q.put("p", {"x": [1, 2]}, keys=["a", "a"]), "'a' more than once"),
        (lambda q: q.put("p", {"x": [1]}, keys=[1]), "`keys`: Expected `str`"),
        (lambda q: q.put(1, {"x": [1]}), "`partition`: Expected `str`"),
        (lambda q: q.put("p", {"x": [1]}, timeout=float("nan")), "`timeout`"),
        (lambda q: q.get("p", rows=3), "`rows` must be a sequence"),
        (lambda q: q.get("p", rows=[2**70]), "`rows`"),
        (lambda q: q.take("p", "t", "x", 1), "`fields`"),
        (lambda q: q.take("p", "t", ["x"], 0), "`size`"),
        (lambda q: q.take("p", "t", ["x"], 6, group=4), "multiple of group=4"),
        (lambda q: q.take("p", "t", ["x"], 1, rank=2, ranks=2), "less than ranks=2"),
        (lambda q: q.take("p", "t", ["x"], 1, sampler="nope"), "sequential, balanced, longest_first"),
    ],
)
def test_bad_calls_name_the_cause_and_leave_leases_alone(queue, call, message):
    queue.put("held", {"x": [1]})
    with queue.take("held", "t", ["x"], np.int64(1)), pytest.raises(InvalidRequest, match=message):
        call(queue)
    assert list(queue.status()["partitions"]) == ["held"]


async def test_the_async_client_and_cancelled_takes(queue):
    async with await connect_async(queue.address) as client:

        async def hold():
            async with client.take("p", "t", ["x"], 2):
                await asyncio.Event().wait()

        for turns in range(0, 60, 3):  # cancelled while it waits, while the reply travels, and inside the block
            task = asyncio.create_task(hold())
            put = asyncio.create_task(client.put("p", {"x": [turns, 1]}))
            await asyncio.sleep(turns / 10_000)
            task.cancel()
            rows = await put
            async with client.take("p", "t", ["x"], 2, timeout=30) as batch:
                assert (batch.rows, batch["x"]) == (rows, [turns, 1])
        assert (await client.status())["partitions"]["p"]["tasks"]["t"] == {"waiting": 0, "leased": 0, "consumed": 40}


def test_ctrl_c_withdraws_a_waiting_take(queue):
    queue.put("p", {"x": [0]})

    def interrupt():
        wait_for(lambda: queue.status()["partitions"]["p"]["tasks"])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            taken(queue, 2)
    finally:
        signal.signal(signal.SIGUSR1, before)
    queue.put("p", {"x": [1]})
    assert len(taken(queue, 2)) == 2


def test_capacity_blocks_new_rows_but_not_their_fields():
    with queue_server("--capacity", "10KiB") as server, connect(address(server)) as queue, ThreadPoolExecutor() as pool:
        block = {"x": np.zeros((2, 1024), np.uint8)}
        rows = queue.put("p", block) + queue.put("p", block)
        with pytest.raises(TimeoutError, match="no room for 2,048 bytes: 4,096 of 10,240"):
            queue.put("p", block, timeout=0.05)
        blocked = pool.submit(queue.put, "p", block)
        for row in rows:
            queue.put("p", {"y": np.zeros((1, 1024), np.uint8)}, rows=[row], timeout=0)
        assert not blocked.done() and queue.status()["bytes"] == 8192
        queue.clear("p", rows)
        assert blocked.result(30) == [4, 5]


def test_a_cluster_key_keeps_others_out():
    with queue_server(env={"BATON_CLUSTER_KEY": "right"}) as server:
        with connect(address(server), key="right") as queue:
            assert queue.get("p", queue.put("p", {"x": ["secret"]}))["x"] == ["secret"]
        with pytest.raises(ConnectionError, match="cluster key"):
            connect(address(server), key="wrong")
        with pytest.raises(ConnectionError, match="needs a cluster key and this end has none"):
            connect(address(server), key="")


def test_a_client_with_a_key_is_told_that_the_queue_may_have_none(shared_queue, monkeypatch):
    monkeypatch.setenv("BATON_CLUSTER_KEY", "for the engines")
    with pytest.raises(ConnectionError, match="this end has a cluster key and it has another or none"):
        connect(address(shared_queue))
    with connect(address(shared_queue), key="") as queue:
        assert len(queue.status()["units"]) == 2


def test_a_script_can_end_with_a_lease_in_an_unfinished_generator(queue):
    rows = queue.put("p", {"x": [1, 2]})
    script = f"""
from baton.rollouts import connect
def batches(queue):
    with queue.take("p", "t", ["x"], 2) as batch:
        yield batch
unfinished = batches(connect({queue.address!r}))
next(unfinished)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    assert taken(queue, 2) == rows


def test_the_clients_thread_ends_before_python_does_and_later_exit_handlers_still_work(queue):
    script = f"""
import atexit, threading
atexit.register(lambda: print(threading.active_count(), queue.get("p")["x"]))
from baton.rollouts import connect
queue = connect({queue.address!r})
queue.put("p", {{"x": [7]}})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "1 [7]\n", "")


def test_a_blocking_call_on_the_clients_own_thread_fails_instead_of_hanging(queue):
    async def callback():
        queue.status()

    with pytest.raises(RuntimeError, match="on_progress"):
        background.submit(callback()).result(30)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--capacity", "lots"], "--capacity takes a positive number of bytes"),
        (["--sampler", "absent.py:x"], "absent.py does not exist"),
        (["--host", "0.0.0.0"], "needs a cluster key"),
        ([], "Address already in use"),
    ],
)
def test_serve_fails_in_one_line(shared_queue, flags, message):
    result = run_baton("rollouts", "serve", "--port", shared_queue.port, *flags)
    assert result.returncode and message in result.stderr and len(result.stderr.splitlines()) == 1
