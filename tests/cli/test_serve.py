"""`baton serve` as a set of processes: its start, its faults and its end."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess

import pytest

from baton.backends.host import usable_threads
from tests.support.models import write_tiny_llama
from tests.support.servers import is_gone, run_baton, running, wait_for

SHORT = {"prompt": [5, 6, 7], "max_tokens": 8, "seed": 1, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 100_000}  # minutes of work, so only a cancel can end it in a test's time


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_tiny_llama(folder, 0, max_position_embeddings=131_072)
    return folder


def ready(server):
    return "is ready" in server.log


def text_of(reply):
    status, body = reply
    assert status == 200, body
    return body["choices"][0]["text"]


def streamed_text(events):
    *chunks, done = [line.removeprefix(b"data: ") for line in events.splitlines() if line.startswith(b"data: ")]
    assert done == b"[DONE]"
    return "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)


def wait_until_idle(server):
    gauges = ("baton_requests_running", "baton_requests_waiting", "baton_kv_pages_in_use")
    wait_for(lambda: not any(map(server.metric, gauges)), timeout=30)


@pytest.fixture(scope="module")
def server(model):
    flags = ("--threads", 1, "--max-running", 1, "--stall-timeout", 0.5, "--step-timeout", 3)
    env = {"BATON_KV_TOKENS": "131072", "BATON_SERVED_MODEL_NAME": "it's tiny"}
    with running("serve", model, *flags, env=env, ready=ready) as server:
        yield server


def test_the_start_ends_with_the_facts_and_a_curl_line_that_works(server):
    banner = server.log.partition("Baton is ready at ")[2]
    assert banner.startswith(server.url)
    assert "it's tiny (as stored)" in banner and "131,072 tokens" in banner and "1 thread" in banner
    assert [server.metric(f"baton_{name}_seconds_count") for name in ("queue_wait", "first_token")] == [0, 0]
    command = shlex.split(re.search(r"curl .*", banner)[0])
    reply = subprocess.run([*command, "--noproxy", "*"], capture_output=True, check=True).stdout
    assert json.loads(reply)["choices"][0]["message"]["role"] == "assistant"


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_stops_the_work_and_frees_the_pages(server, stream):
    with server.post_without_reading("/v1/completions", ENDLESS | {"stream": stream}):
        wait_for(lambda: server.metric("baton_kv_pages_in_use"))
    wait_until_idle(server)


def test_a_queued_request_leaves_the_queue_with_its_client(server):
    with server.post_without_reading("/v1/completions", ENDLESS):
        wait_for(lambda: server.metric("baton_requests_running"))
        with server.post_without_reading("/v1/completions", SHORT):
            wait_for(lambda: server.metric("baton_requests_waiting"))
        wait_for(lambda: not server.metric("baton_requests_waiting"))
        assert server.metric("baton_requests_running") == 1
    wait_until_idle(server)


def test_a_stalled_reader_is_cancelled(server):
    left = server.log.count("status=499")
    with server.post_without_reading("/v1/completions", ENDLESS | {"stream": True, "logprobs": 20}):
        wait_for(lambda: server.log.count("status=499") > left)
        wait_until_idle(server)


def test_an_engine_cancels_the_requests_of_a_dead_api_worker(server):
    with server.post_without_reading("/v1/completions", ENDLESS):
        wait_for(lambda: server.metric("baton_kv_pages_in_use"))
        server.workers()["api-0"].kill()
        server.wait_until(lambda: "api-0 is back" in server.log)
        wait_until_idle(server)


def test_health_tells_the_truth_while_a_killed_engine_restarts(server):
    before = text_of(server.call("/v1/completions", SHORT))
    server.process.send_signal(signal.SIGSTOP)  # holds the restart back
    try:
        server.workers()["engine-0"].kill()
        wait_for(lambda: server.call("/health")[0] == 503)
    finally:
        server.process.send_signal(signal.SIGCONT)
    server.wait_until(lambda: "engine-0 is back" in server.log and server.healthy())
    assert text_of(server.call("/v1/completions", SHORT)) == before


def test_a_frozen_engine_is_replaced_and_its_request_still_ends(server):
    before = text_of(server.call("/v1/completions", SHORT))
    frozen = server.workers()["engine-0"]
    frozen.suspend()
    assert text_of(server.call("/v1/completions", SHORT)) == before
    assert is_gone(frozen) and "engine-0 made no progress for 3 s" in server.log


def test_many_processes_over_queues_give_the_same_answer_and_drain_on_sigterm(model, server):
    body = SHORT | {"max_tokens": 1500}
    expected = text_of(server.call("/v1/completions", body))
    flags = ("--engines", 2, "--api-workers", 2, "--transport", "queue", "--log-format", "json")
    with running("serve", model, *flags, ready=lambda fleet: '"ready"' in fleet.log) as fleet:
        children = fleet.workers()
        assert sorted(children) == ["api-0", "api-1", "engine-0", "engine-1"]
        assert f"{max(1, usable_threads() // 2)} thread" in fleet.log
        assert not any("libzmq" in region.path for region in children["api-0"].memory_maps())
        with fleet.open("/v1/completions", body | {"stream": True}) as response:
            first = response.readline()
            os.killpg(fleet.process.pid, signal.SIGTERM)
            assert streamed_text(first + response.read()) == expected
        assert fleet.process.wait(60) == 0
        assert all(map(is_gone, children.values()))
        assert {json.loads(line)["level"] for line in fleet.log.splitlines()} == {"info"}


def test_children_die_with_the_parent(server):
    """The last test to use this server."""
    children = server.workers().values()
    server.process.kill()
    wait_for(lambda: all(map(is_gone, children)), timeout=5)


def assert_one_line(result, words):
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith("baton: ") and words in line


def test_a_busy_port_is_one_line(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_one_line(run_baton("serve", model, "--port", port), f"127.0.0.1:{port}: Address already in use")


def test_a_failure_in_an_engine_or_an_api_worker_is_one_line(model, tmp_path):
    assert_one_line(run_baton("serve", tmp_path, "--port", 0), "config.json")
    assert_one_line(run_baton("serve", model, "--port", 0, "--strategy", "best"), "unknown strategy 'best'")


def test_help_lists_every_command_and_groups_the_flags():
    assert {"serve", "route", "run", "rollouts"} <= set(run_baton("--help").stdout.split())
    words = run_baton("serve", "--help", env={"NO_COLOR": "1"}).stdout.split()
    assert {"Examples:", "Model", "Engine", "Fleet", "HTTP", "--kv-tokens"} <= set(words)
