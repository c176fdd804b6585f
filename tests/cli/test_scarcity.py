"""`baton serve` where descriptors, memory or its own folder are lacking, and when it is interrupted at once."""

import contextlib
import http.client
import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.models import tiny_llama
from tests.support.servers import running, wait_for

TEXT = "/v1/completions"
SHORT = {"prompt": [5, 6, 7], "max_tokens": 2, "seed": 1}


def ready(server):
    return "is ready" in server.log


@pytest.fixture(scope="module")
def server():
    limits = ["-S -n 64", "-H -n 256"]
    with running("serve", tiny_llama(), "--threads", 1, "--api-workers", 2, ulimit=limits, ready=ready) as server:
        yield server


def statuses_of_connections(server, count):
    with contextlib.ExitStack() as stack:
        statuses = []
        for _ in range(count):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=60))
            connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            with http.client.HTTPResponse(connection) as response:
                response.begin()
                statuses.append(response.status)
                if response.status != 200:
                    assert b"limit of 256 open files" in response.read()
                    connection.close()
        return statuses


def test_connections_go_past_the_soft_limit_and_are_told_of_the_hard_one(server):
    statuses = statuses_of_connections(server, 500)
    assert set(statuses[:150]) == {200} and set(statuses) == {200, 503}
    assert "too many connections" in server.log
    server.wait_until(lambda: server.call(TEXT, SHORT)[0] == 200)


def test_restarted_api_workers_refuse_nobody_even_after_the_private_folder_is_removed(server):
    expected = server.call(TEXT, SHORT)[1]["choices"]
    (folder,) = server.log_path.parent.glob("baton-*")
    sockets = {path.name for path in folder.iterdir() if path.is_socket()}
    shutil.rmtree(folder, ignore_errors=True)
    server.wait_until(lambda: all((folder / name).exists() for name in sockets))
    assert folder.stat().st_mode & 0o777 == 0o700
    server.wait_until(lambda: server.call(TEXT, SHORT) and "baton_request_seconds_count" in server.call("/metrics")[1])

    old = [server.workers()[name] for name in ("api-0", "api-1")]
    for worker in old:
        worker.kill()
    psutil.wait_procs(old)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: server.call(TEXT, SHORT), range(32)))
    assert [reply.get("choices") for _, reply in replies] == [expected] * 32


@pytest.mark.parametrize(
    ("limit", "flags", "words"),
    [
        ("-n 40", [], "may open only 40 files here, and this command needs 128; raise the hard limit"),
        ("-v 4000000", ["--kv-tokens", 10**8], "--kv-tokens"),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not hold a process to `ulimit -v`")
def test_too_little_to_start_is_one_line_that_says_what_to_do(limit, flags, words):
    with running("serve", tiny_llama(), *flags, "--log-level", "error", ulimit=[limit], ready=None) as server:
        assert server.process.wait(120) == 1
        (line,) = server.log.splitlines()
        assert line.startswith("baton: ") and words in line


@pytest.mark.parametrize("moment", ["importing", "starting workers"])
@pytest.mark.skipif(sys.platform != "linux", reason="it reads a process's mappings")
def test_an_early_ctrl_c_is_one_line(moment):
    with running("serve", tiny_llama(), ready=None) as server:
        process = psutil.Process(server.process.pid)
        if moment == "importing":
            wait_for(lambda: any("msgspec" in region.path for region in process.memory_maps()))
        else:
            wait_for(lambda: len(process.children()) == 2)
        os.killpg(process.pid, signal.SIGINT)
        server.process.wait(60)
        assert len(server.log.splitlines()) <= 1 and "Traceback" not in server.log
