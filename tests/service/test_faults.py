"""Processes that die, freeze or are told to stop, under `baton run`."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.servers import is_gone, running, wait_for

SINGLE = f"{Path(__file__).with_name('services.py')}:Single"
ECHO = {"do": "echo", "value": 1}


def hold(pool, server, folder):
    """A request that has reached `predict`, and stays there until the folder has a file named "open"."""
    folder.mkdir(exist_ok=True)
    reply = pool.submit(server.call, "/predict", {"do": "wait", "folder": str(folder)})
    mark = wait_for(lambda: next(folder.glob("pid-*"), None))
    return reply, int(mark.name.removeprefix("pid-"))


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


@pytest.mark.parametrize("transport", ["zmq", "queue"])
def test_a_killed_worker_fails_its_requests_and_comes_back(transport, tmp_path):
    with running("run", SINGLE, "--transport", transport) as server:
        server.wait_until(lambda: "is ready" in server.log)
        with server.open("/predict", {"do": "endless", "pause": 0.01, "folder": str(tmp_path)}) as response:
            response.readline()
            server.process.send_signal(signal.SIGSTOP)  # holds the restart back
            server.workers()["worker-0"].kill()
            assert "worker-0 died or froze" in json.loads(response.read().splitlines()[-1])["error"]["message"]
        assert server.call("/health") == (503, {"status": "unavailable", "workers_up": 0, "workers": 1})
        assert server.call("/predict", ECHO)[0] == 503
        server.process.send_signal(signal.SIGCONT)
        server.wait_until(server.healthy)
        assert server.call("/predict", ECHO) == (200, 1)
        assert "worker-0 was ended by a signal (Killed); restarting it in 0.1 s" in server.log


def test_a_frozen_worker_is_replaced():
    with running("run", SINGLE, "--step-timeout", 1) as server:
        server.wait_until(lambda: "is ready" in server.log)
        frozen = server.workers()["worker-0"]
        frozen.suspend()
        assert server.call("/predict", ECHO)[0] == 503
        server.wait_until(lambda: server.call("/predict", ECHO) == (200, 1))
        assert is_gone(frozen)


def test_workers_and_api_workers_share_the_load_and_fail_alone(pool, tmp_path):
    with running("run", SINGLE, "--workers", 2, "--api-workers", 2) as server:
        server.wait_until(lambda: "is ready" in server.log)
        wait_for(lambda: server.call("/predict", {"do": "describe"})[1]["pid"] == server.workers()["worker-1"].pid)
        wait_for(lambda: server.call("/predict", {"do": "describe"})[1]["pid"] == server.workers()["worker-0"].pid)

        # Whichever API worker had the stream, its death cancels the work.
        with server.open("/predict", {"do": "endless", "pause": 0.01, "folder": str(tmp_path)}) as response:
            response.readline()
            for name in ("api-0", "api-1"):
                server.workers()[name].kill()
            wait_for((tmp_path / "closed").exists)
        server.wait_until(lambda: server.log.count("is back") == 2)

        # SIGTERM to one worker lets it finish, and the other serves meanwhile.
        held, pid = hold(pool, server, tmp_path / "held")
        os.kill(pid, signal.SIGTERM)
        wait_for(lambda: server.call("/health")[1]["workers_up"] == 1)
        (tmp_path / "held" / "open").touch()
        assert held.result() == (200, "through")
        server.wait_until(lambda: server.log.count("is back") == 3)


def test_sigterm_drains_then_exits(pool, tmp_path):
    with running("run", SINGLE) as server:
        children = server.workers().values()
        held, _ = hold(pool, server, tmp_path)
        server.process.terminate()
        wait_for(lambda: not server.healthy())
        (tmp_path / "open").touch()
        assert held.result() == (200, "through")
        assert server.process.wait(60) == 0
        assert all(map(is_gone, children))
        assert not list(server.log_path.parent.glob("baton-*"))
        assert "WARNING" not in server.log and "Traceback" not in server.log


def test_the_drain_has_an_end(pool, tmp_path):
    with running("run", SINGLE, "--drain-timeout", 0.1) as server:
        server.wait_until(lambda: "is ready" in server.log)
        held, _ = hold(pool, server, tmp_path)
        server.process.send_signal(signal.SIGINT)
        assert held.result()[0] == 503
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0


def test_children_die_with_the_parent_and_the_port_works_again(pool, tmp_path):
    with running("run", SINGLE, "--workers", 2) as server:
        server.wait_until(lambda: "is ready" in server.log)
        children = server.workers()
        hold(pool, server, tmp_path)
        children["worker-0"].suspend()
        server.process.kill()
        wait_for(lambda: all(map(is_gone, children.values())), timeout=5)
        with running("run", SINGLE, port=server.port) as again:
            assert again.call("/predict", ECHO) == (200, 1)


def test_a_full_queue_is_a_429(pool, tmp_path):
    with running("run", SINGLE, env={"BATON_MAX_REQUESTS": "1"}) as server:
        held, _ = hold(pool, server, tmp_path)
        assert server.call("/predict", ECHO)[0] == 429
        (tmp_path / "open").touch()
        assert held.result() == (200, "through")
        assert server.call("/predict", ECHO) == (200, 1)
