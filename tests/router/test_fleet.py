"""Real fleets answer exactly as one engine does, and obey their control routes under load."""

import platform
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from baton.router.strategies import BUILT_IN
from tests.router.fleets import AUTH, CHAT, ENV, KINDS, Fleet, chat, name_of, serving, stream
from tests.support.models import tiny_llama
from tests.support.servers import running, wait_for

EXAMPLE = f"{Path(__file__).parents[2]}/examples/strategy.py:long_prompts_apart"
LONG = 1500  # tokens, for a reply that is still running when a test steps in


@pytest.mark.parametrize("strategy", [*BUILT_IN, pytest.param(EXAMPLE, id="example")])
def test_every_kind_of_request_gets_one_engines_answer(strategy, fleet, single):
    fleet.control("strategy", strategy=strategy)
    bodies = [chat(kind, (strategy[-8:], fleet.front.port), words=150) for kind in KINDS]
    received = fleet.total("kv_received_tokens")
    with ThreadPoolExecutor(len(bodies)) as threads:
        replies = list(threads.map(lambda body: stream(fleet.front, body), bodies))
    assert replies == [stream(single, body) for body in bodies]
    if strategy in ("disaggregated", "balanced", EXAMPLE):
        assert fleet.total("kv_received_tokens") > received + 100 * len(bodies)
        assert all(reply.engines[-1:] == list(fleet.engines())[1:] for reply in replies)


def test_a_reply_and_the_metrics_say_where_it_ran(fleet):
    fleet.control("strategy", strategy="disaggregated")
    figures = ("baton_kv_received_tokens_total", "baton_queue_wait_seconds_count", "baton_kv_transfer_seconds_count")
    before = [fleet.front.metric(name) for name in figures]
    with fleet.front.open("/v1/completions", {"prompt": list(range(10, 110)), "max_tokens": 2}) as response:
        assert response.getheader("x-baton-engine") == ", ".join(fleet.engines())
    assert [fleet.front.metric(name) - old for name, old in zip(figures, before, strict=True)] == [99, 1, 1]
    assert fleet.front.metric("baton_engine_up") == 2


def test_a_drained_request_takes_its_kv_along(fleet, single):
    body, counted = chat("sampled", ("drain", fleet.front.port), words=200, max_tokens=LONG), []

    def drain_once():
        if not counted:
            counted.append(fleet.total("kv_received_tokens"))
            counted.append(next(name for name, engine in fleet.engines().items() if engine["status"]["running"]))
            state = fleet.control("drain", engine=counted[1])
            assert {e["name"]: e["state"] for e in state["engines"]}[counted[1]] == "draining"

    reply = stream(fleet.front, body, drain_once)
    assert reply == stream(single, body)
    assert len(reply.engines) == 2 and reply.engines[0] == counted[1]
    assert fleet.total("kv_received_tokens") > counted[0] + 200
    assert all(counted[1] not in stream(fleet.front, chat("greedy", n)).engines for n in range(4))
    fleet.control("resume", engine=counted[1])


def test_engines_come_and_go_and_strategies_change_under_load(fleet, single):
    body, stop, seen = chat("penalised", "load", max_tokens=16), threading.Event(), set()
    right = stream(single, body)

    def load():
        while not stop.is_set():
            reply = stream(fleet.front, body)
            assert reply == right
            seen.update(reply.engines)

    with ThreadPoolExecutor(3) as threads:
        clients = [threads.submit(load) for _ in range(3)]
        try:
            for strategy in reversed(BUILT_IN):
                assert fleet.control("strategy", strategy=strategy)["strategy"] == strategy
            fleet.control("engines/add", url=single.url + "/v1/")
            fleet.front.wait_until(lambda: name_of(single) in seen or any(client.done() for client in clients))
            fleet.control("engines/remove", url=name_of(single))
            fleet.front.wait_until(lambda: all(name_of(single) not in fleet.engines() for _ in range(10)))
        finally:
            stop.set()
        for client in clients:
            client.result()


def test_no_api_worker_steers_or_uses_an_engine_that_another_has_removed(local, single):
    def on_every_worker(call):
        with ThreadPoolExecutor(8) as threads:
            return list(threads.map(call, range(8)))

    local.control("engines/add", url=single.url)
    assert all(name_of(single) in engines for engines in on_every_worker(lambda _: local.engines()))
    local.control("engines/remove", url=single.url)
    try:
        on_every_worker(lambda _: local.control("pause"))
        assert Fleet(single).engines()["engine-0"]["state"] == "up"
    finally:
        local.control("resume")
        Fleet(single).control("resume")
    replies = on_every_worker(lambda n: stream(local.front, chat("greedy", n, max_tokens=8)))
    assert all(name_of(single) not in reply.engines for reply in replies)


def test_a_pause_holds_requests_and_new_weights_reach_every_engine_or_none(fleet, single, tmp_path):
    body = chat("greedy", "weights", max_tokens=8)
    old = stream(single, body)
    paused, other = fleet.engines()
    fleet.control("pause", engine=paused)
    if fleet.servers:  # a second API worker would learn of it at its next health check only
        assert all(stream(fleet.front, body).engines == [other] for _ in range(2))
    fleet.control("pause")
    with ThreadPoolExecutor(1) as threads:
        held = threads.submit(stream, fleet.front, body)
        fleet.front.wait_until(lambda: fleet.total("waiting") == 1)
        status, refusal = fleet.front.call("/control/weights", {"path": str(tmp_path)}, AUTH)
        assert (status, "config.json" in refusal["error"]["message"]) == (400, True)
        upload = Path(tiny_llama(1), "model.safetensors").read_bytes()
        headers = AUTH | {"content-type": "application/octet-stream"}
        status, update = fleet.front.call("/control/weights?version=5", upload, headers)
        assert (status, update["weight_version"], fleet.total("weight_version")) == (200, 5, 10)
        fleet.control("resume")
        assert held.result().fingerprints == {update["fingerprint"]} and held.result().choices != old.choices

    assert fleet.control("weights", path=tiny_llama())["weight_version"] == 6
    fleet.control("weights", path=tiny_llama(), version=0)
    assert stream(fleet.front, body) == old


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("strategy", {"strategy": "fastest"}, 400, "least-conn"),
        ("drain", {"engine": "nobody"}, 404, "not in the fleet"),
        ("drain", {"name": "engine-0"}, 400, "unknown field"),
        ("engines/add", {"url": "ftp://127.0.0.1"}, 400, "not a server's URL"),
        ("engines/remove", {"url": "engine-0"}, 400, "drain it"),
        ("engines/add", {"url": "127.0.0.1:1", "kind": "upstream"}, 400, "baton route"),
        ("pause", {"mode": "abort"}, 400, "mode"),
        ("weights", {}, 400, "path"),
    ],
)
def test_a_bad_control_call_is_refused(local, route, body, status, cause):
    got, reply = local.front.call(f"/control/{route}", body, AUTH)
    assert (got, cause in reply["error"]["message"]) == (status, True)
    assert local.front.call(f"/control/{route}", body, {"Authorization": "Bearer wrong"})[0] == 401


def test_sigterm_moves_streams_away_with_their_kv_unless_there_is_nowhere_to_go(single):
    body = chat("sampled", "sigterm", words=200, max_tokens=LONG)
    with (
        serving(ready=None) as first,
        serving(ready=None) as second,
        running("route", "--engine", first.url, "--engine", second.url, "--queue-timeout", 0.2, env=ENV) as front,
    ):
        servers = {name_of(server): server for server in (first, second)}
        fleet = Fleet(front, servers)
        fleet.wait_until_idle()

        def end_its_server():
            if ending:
                ending.clear()
                name = next(n for n, engine in fleet.engines().items() if engine["permits"])
                engine = fleet.process(name)
                engine.suspend()  # so that the reply cannot end before the signal has taken effect
                servers[name].process.send_signal(signal.SIGTERM)
                wait_for(lambda: not servers[name].healthy())
                engine.resume()

        ending = [True]
        moved = stream(front, body, end_its_server)
        assert len(moved.engines) == 2 and front.metric("baton_kv_received_tokens_total") > 200
        assert (front.metric("baton_migrations_total"), front.metric("baton_failovers_total")) == (1, 0)
        assert servers[moved.engines[0]].process.wait(60) == 0

        ending = [True]
        stayed = stream(front, body, end_its_server)
        assert stayed.engines == moved.engines[1:] and servers[stayed.engines[0]].process.wait(60) == 0
        front.wait_until(lambda: not front.healthy())
        with front.open(CHAT, body) as refused:
            assert (refused.status, refused.getheader("retry-after")) == (503, "1")
    assert moved == stayed == stream(single, body)


def test_a_request_goes_on_on_the_only_engine_once_it_is_restarted(single):
    body, victims = chat("forced", "restart", max_tokens=LONG) | {"guided_regex": "([a-z]{9}§§){300}"}, []
    right, failovers = stream(single, body), single.metric("baton_failovers_total")

    def kill_once():
        if not victims:
            victims.append(single.workers()["engine-0"])
            victims[0].kill()

    assert stream(single, body, kill_once) == right
    assert single.metric("baton_failovers_total") == failovers + 1


def test_models_are_told_apart_and_keys_are_needed(single):
    with serving("--served-model-name", "other", "--api-key", "k", seed=1, env={}, ready=None) as other:
        flags = ["--engine", single.url, "--engine", other.url, "--api-key", "k", "--strategy", "disaggregated"]
        with running("route", *flags, env={"BATON_CLUSTER_KEY": ""}) as front:
            key = {"Authorization": "Bearer k"}
            front.wait_until(lambda: len(front.call("/v1/models", headers=key)[1]["data"]) == 2)
            for server in (single, other):
                body = chat("greedy", "names") | {"model": server.call("/engine/info", headers=key)[1]["model"]}
                assert front.call(CHAT, body, key)[1]["choices"] == server.call(CHAT, body, key)[1]["choices"]
            assert front.call(CHAT, body | {"model": "neither"}, key)[0] == 404
            assert [other.call(path)[0] for path in ("/engine/info", "/engine/status", "/fleet")] == [401] * 3
            assert other.call("/engine/generate", {})[0] == 401
            assert [other.call(path, {}, key)[0] for path in ("/control/drain", "/microserving/release")] == [404] * 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is x86's")
def test_a_stream_fails_over_unchanged_to_another_instruction_set(single):
    body = chat("sampled", "instruction sets", max_tokens=LONG)
    with (
        serving(env=ENV | {"BATON_ISA": "avx2"}, ready=None) as first,
        serving(env=ENV | {"BATON_ISA": "portable"}, ready=None) as second,
        running("route", "--engine", first.url, "--engine", second.url, env=ENV) as front,
    ):
        fleet = Fleet(front, {name_of(server): server for server in (first, second)})
        fleet.wait_until_idle()
        assert [engine["backend"].split(", ")[1] for engine in fleet.engines().values()] == ["avx2", "portable"]
        victims = [first.workers()["engine-0"]]
        reply = stream(front, body, lambda: victims and victims.pop().kill())
    assert reply.engines == [name_of(first), name_of(second)]
    assert reply == stream(single, body)
