"""Processes die, freeze and are cut off."""

import contextlib
import itertools
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from baton.request.errors import Unavailable
from baton.rollouts import LeaseLost, RowsLost, connect
from tests.rollouts import chaos_worker
from tests.rollouts.chaos_worker import GROUP, GROUPS
from tests.rollouts.support import address, queue_server
from tests.support.servers import wait_for

HOLDER = """
import sys
from baton.rollouts import connect
with connect(sys.argv[1]).take("frozen", "t", ["x"], 1) as batch:
    print(*batch.rows, flush=True)
    input()
"""


@pytest.fixture(scope="module", autouse=True)
def frozen(shared_queue):
    """Freeze a holder first, so that its lease runs out while other tests run."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ThreadPoolExecutor() as pool, connect(address(shared_queue)) as queue:
        queue.put("frozen", {"x": [0, 1]})
        slow = queue.take("frozen", "t", ["x"], 1)
        with subprocess.Popen([sys.executable, "-c", HOLDER, queue.address], **pipes) as holder:
            row = int(holder.stdout.readline())
            holder.send_signal(signal.SIGSTOP)
            yield slow, holder, row, pool.submit(queue.take, "frozen", "t", ["x"], 2, min_size=1, timeout=30)
            holder.kill()


def test_with_workers_killed_at_random_each_task_acknowledges_each_row_once(tmp_path):
    rng, capacity, journal = random.Random(0), 3 << 20, tmp_path / "journal"  # all rows would take 15 MiB
    journal.touch()

    def notes():
        return [line.split() for line in journal.read_text().split("\n")[:-1]]

    with queue_server("--units", 2, "--capacity", capacity) as server, connect(address(server)) as queue:

        def start(role):
            arguments = [address(server), journal, role, str(rng.random())]
            return role, subprocess.Popen([sys.executable, chaos_worker.__file__, *arguments])

        workers = [start(role) for role in ("produce", "score", "train") * 2]
        kill_at = sorted(rng.sample(range(GROUPS - 10), 15))  # by progress, so that a slow machine sees no more
        cleared, peak, deadline = [], 0, time.monotonic() + 240
        try:
            while len(cleared) < GROUPS:
                assert time.monotonic() < deadline and not any(process.poll() for _, process in workers)
                peak = max(peak, queue.status()["bytes"])
                if kill_at and len(cleared) >= kill_at[0]:
                    role, process = workers[index := rng.randrange(len(workers))]
                    process.send_signal(signal.SIGSTOP)
                    said = [words[1] for words in notes() if int(words[0]) == process.pid]
                    # The first three kills wait for a victim that holds a lease; the others fall anywhere.
                    if said and (said[-1] == "took" or len(kill_at) <= 12):
                        process.kill()
                        process.wait()
                        workers[index], kill_at = start(role), kill_at[1:]
                    else:
                        process.send_signal(signal.SIGCONT)
                # Clear once neither task has a row left to acknowledge.
                status = queue.status()["partitions"].get("p", {"rows": 0, "tasks": {}})
                rows = queue.get("p", fields=["group"]) if status["rows"] else None
                done = [status["tasks"].get(task, {}).get("consumed") == status["rows"] for task in ("score", "train")]
                if rows and all(done):
                    queue.clear("p", rows.rows[: status["rows"]])
                    cleared += rows["group"][: status["rows"] : GROUP]
                else:
                    time.sleep(0.005)
        finally:
            for _, process in workers:
                process.kill()
                process.wait()
        wait_for(lambda: queue.status()["bytes"] == 0, what="the reservations of killed workers to be freed")

    print(f"{15 - len(kill_at)} kills; at most {peak:,} of {capacity:,} bytes")
    assert sorted(cleared) == list(range(GROUPS)) and capacity / 2 < peak <= capacity
    history = defaultdict(list)
    for pid, event, task, *groups in notes():
        for group in groups:
            history[task, int(group)].append((pid, event))
    assert len(history) == 2 * GROUPS
    for events in history.values():
        # Only the last taker got as far as an acknowledgement; it may have died before it could say so.
        last = [pid for pid, event in events if event == "took"][-1]
        assert (last, "acking") in events and [pid for pid, event in events if event == "acked"] in ([], [last])
        assert max(Counter(events).values()) == 1
    assert any(len({pid for pid, _ in events}) > 1 for events in history.values()), "no kill hit a lease"


def test_a_lost_unit_and_then_a_lost_ledger_name_the_rows(tmp_path):
    data = np.arange(4 << 18).reshape(4, -1)
    with queue_server("--units", 2) as server, connect(address(server)) as queue, ThreadPoolExecutor() as pool:
        queue.put("p", {"x": data})
        server.workers()["unit-0"].kill()
        lost = wait_for(lambda: queue.status()["partitions"]["p"]["lost"])
        kept = sorted({0, 1, 2, 3} - set(lost))
        for call in (
            lambda: queue.get("p"),
            lambda: queue.take("p", "t", ["x"], 4),
            lambda: queue.save(tmp_path / "s"),
        ):
            with pytest.raises(RowsLost, match=f"rows {lost[0]}-{lost[1]} of partition 'p': 'x' lost") as caught:
                call()
            assert caught.value.rows == lost
        np.testing.assert_array_equal(queue.get("p", kept)["x"], data[kept])
        wait_for(lambda: len(queue.status()["units"]) == 2, what="a new unit")
        queue.put("p", {"x": data[lost]}, rows=lost)
        batch = queue.take("p", "t", ["x"], 4, timeout=30)
        np.testing.assert_array_equal(batch["x"], data)

        waiting = pool.submit(queue.take, "p", "other", ["never"], 1)
        server.workers()["ledger"].kill()
        with pytest.raises(RowsLost, match="rows 0-3 of partition 'p': not acknowledged"):
            batch.ack()
        assert isinstance(waiting.exception(60), Unavailable)
        assert server.process.wait(60) == 1 and "every row is lost" in server.log
        with queue_server(port=server.port), pytest.raises(RowsLost, match=r"row 2 of .* was restarted"):
            queue.get("p", [2])


def test_a_frozen_holder_loses_its_lease_and_a_merely_slow_one_does_not(frozen):
    slow, holder, row, redelivery = frozen
    assert redelivery.result().rows == [row]
    slow.ack()
    holder.send_signal(signal.SIGCONT)
    assert f"LeaseLost: row {row} of partition 'frozen'" in holder.communicate("\n")[1]


class Cutter:
    """A TCP relay that hangs up when a word passes."""

    def __init__(self, port):
        self.word = None
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._relay, args=pair, daemon=True).start()

    def _relay(self, source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(65536):
                if self.word and self.word in data:
                    self.word = None
                    break
                target.sendall(data)
            source.shutdown(socket.SHUT_RDWR)
            target.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("word", "granted"), [(b"Reserved", False), *itertools.product([b"Commit", b"Stored"], [False, True])]
)
def test_a_put_that_is_cut_off_at_any_step_is_stored_once(queue, shared_queue, word, granted):
    with contextlib.closing(Cutter(shared_queue.port)) as cutter, connect(cutter.address) as client:
        if granted:  # after its first put, a client has a reservation in hand
            client.put("other", {"x": np.zeros((1, 0))})
        cutter.word = word
        rows = client.put("p", {"x": np.arange(3)})
        assert cutter.word is None and queue.get("p").rows == rows
        wait_for(lambda: queue.status()["bytes"] == 24)


def test_an_acknowledgement_that_is_cut_off_tells_what_became_of_it(queue, shared_queue):
    rows = queue.put("p", {"x": [1, 2]})
    with contextlib.closing(Cutter(shared_queue.port)) as cutter, connect(cutter.address) as client:
        arrived, never_sent = (client.take("p", "t", ["x"], 1) for _ in rows)
        cutter.word = b"Confirmed"
        arrived.ack()
        assert queue.take("p", "t", ["x"], 2, min_size=1, timeout=30).rows == rows[1:]
        with pytest.raises(LeaseLost):
            never_sent.ack()
