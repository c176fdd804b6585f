"""Named keys on a real server with two API workers."""

import contextlib
import json
import os
import signal

import psutil
import pytest

from baton.api.allowances import Allowances
from baton.api.keys import ApiKey
from tests.support.models import write_tiny_llama
from tests.support.servers import running

TEXT = "/v1/completions"
SHORT = {"model": "a", "prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": True}
CONFIG = """
api-workers = 2
log-format = "json"
threads = 1
strategy = "rule.py:telling"
api-key = ["sk-plain-1", "sk-plain-2"]
[models.a]
model = "model"
aliases = ["default"]
[models.b]
model = "model"
load = "on-demand"
[keys]
alice = "sk-alice"
bob = "sk-bob"
carol = { key = "sk-carol", cache-group = "office" }
dave = { key = "sk-dave", cache-group = "office" }
narrow = { key = "sk-narrow", models = ["default"] }
single = { key = "sk-single", max-requests = 1 }
thrifty = { key = "sk-thrifty", tokens-per-minute = 100 }
"""
STRATEGY = """
async def telling(request, pool):
    if request.user:
        raise ValueError(f"{request.user} with the key of {request.client}")
    async for event in (await pool.pick()).start_generate(request):
        yield event
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    write_tiny_llama(folder / "model", max_position_embeddings=131_072)
    (folder / "baton.toml").write_text(CONFIG)
    (folder / "rule.py").write_text(STRATEGY)
    return folder / "baton.toml"


@pytest.fixture(scope="module")
def server(config):
    with running("serve", "--config", config, ready=lambda server: '"ready"' in server.log) as server:
        yield server


def key(name):
    return {"authorization": f"Bearer sk-{name}"}


@contextlib.contextmanager
def through(server, name):
    """The other API worker is stopped meanwhile, so this one takes each new connection."""
    other = server.workers()["api-1" if name == "api-0" else "api-0"]
    other.suspend()
    try:
        server.wait_until(lambda: other.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        other.resume()


def test_every_key_works_in_either_header(server):
    for name in ("plain-1", "plain-2", "alice"):
        assert server.call(TEXT, SHORT, key(name))[0] == 200
        assert server.call(TEXT, SHORT, {"x-api-key": f"sk-{name}", "authorization": "Bearer unset"})[0] == 200
    assert server.call(TEXT, SHORT, key("nobody"))[0] == server.call(TEXT, SHORT)[0] == 401
    assert server.call("/version")[1].keys() == {"version"}


def test_a_strategy_beside_the_file_sees_the_keys_name_and_the_user(server):
    status, reply = server.call(TEXT, SHORT | {"user": "a guest"}, key("alice"))
    assert status == 500 and "a guest with the key of alice" in reply["error"]["message"]


def test_a_key_sees_and_uses_only_its_models(server):
    assert [card["id"] for card in server.call("/v1/models", None, key("narrow"))[1]["data"]] == ["a", "default"]
    assert server.call(TEXT, SHORT | {"model": None}, key("narrow"))[1]["model"] == "a"
    request = {"request": {"id": "r", "model": "b", "prompt": [5], "max_tokens": 1}}
    for path, body in ((TEXT, SHORT), ("/tokenize", {"prompt": "x"}), ("/engine/generate", request)):
        status, reply = server.call(path, body if "request" in body else body | {"model": "b"}, key("narrow"))
        assert (status, reply["error"]["code"]) == (403, "permission_denied"), path
    assert "`b`" not in server.call(TEXT, SHORT | {"model": "c"}, key("narrow"))[1]["error"]["message"]
    assert "engine-1" not in server.workers()


def test_keys_share_a_cache_only_if_the_file_says_so(server):
    def cached(name, **more):
        reply = server.call(TEXT, SHORT | {"prompt": list(range(10, 75))} | more, key(name))[1]
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("alice"), cached("alice"), cached("bob"), cached("bob", cache_salt="alice")] == [0, 64, 0, 0]
    assert [cached("carol"), cached("dave"), cached("dave", cache_salt="x")] == [0, 64, 0]
    assert [cached("plain-1"), cached("plain-2")] == [0, 64]


def test_tokens_a_minute_are_counted_across_api_workers(server):
    with through(server, "api-0"):
        assert server.call(TEXT, SHORT | {"max_tokens": 997, "stream": True}, key("thrifty"))[0] == 200
        assert server.call(TEXT, SHORT, key("thrifty"))[0] == 429
    with through(server, "api-1"), server.open(TEXT, SHORT, key("thrifty")) as response:
        assert response.status == 429 and 480 < int(response.headers["retry-after"]) <= 541  # 900 too many
        assert "100 tokens a minute" in json.load(response)["error"]["message"]
    assert server.call("/v1/models", None, key("thrifty"))[0] == server.call(TEXT, SHORT, key("bob"))[0] == 200


def test_retry_after_is_when_the_key_works_again():
    now, thrifty = [0.0], ApiKey(b"", "thrifty", tokens_per_minute=600)
    allowances = Allowances(lambda: now[0])
    now[0] = 3600  # an idle hour saves up no more than a minute's worth
    assert allowances.admit(1, thrifty) is None
    allowances.settle(1, thrifty, 695)
    assert allowances.admit(2, thrifty).retry_after == 10
    now[0] += 9
    assert allowances.admit(2, thrifty).retry_after == 1
    now[0] += 1
    assert allowances.admit(2, thrifty) is None


def test_logs_and_metrics_have_names_counts_and_times_but_no_secret(server):
    request = {"request": {"id": "r", "model": "a", "prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": True}}
    for name, path, body in (("text", TEXT, SHORT), ("engine", "/engine/generate", request)):
        assert server.call(path, body, key("bob") | {"x-request-id": f"seen-{name}"})[0] == 200
        (line,) = server.wait_until(lambda name=name: [x for x in server.log.splitlines() if f"seen-{name}" in x])
        entry = json.loads(line)
        assert entry.items() >= {"key": "bob", "model": "a", "prompt_tokens": 3, "tokens": 2}.items()
        assert entry["prompt_ms"] > 0 and entry["queue_ms"] + entry["prompt_ms"] + entry["reply_ms"] <= entry["ms"] + 1
    metrics = server.call("/metrics")[1]
    for series in (
        'baton_request_tokens_total{key="bob",kind="generated",model="a"}',
        'baton_http_requests_total{key="bob",model="a",route="/v1/completions",status="200"}',
        'baton_request_seconds_count{model="a"}',
        'baton_first_token_seconds_count{model="a"}',
    ):
        assert series in metrics
    assert "sk-" not in metrics + server.log


def test_sighup_reads_the_keys_again_and_never_opens_the_server(server, config):
    def reload(text, sign):
        before = server.log.count(sign)
        config.write_text(text)
        os.killpg(server.process.pid, signal.SIGHUP)
        server.wait_until(lambda: server.log.count(sign) > before)

    def statuses(*names):
        found = set()
        for worker in ("api-0", "api-1"):
            with through(server, worker):
                found.add(tuple(server.call("/v1/models", None, key(name))[0] for name in names))
        return found

    workers = server.workers()
    reload(CONFIG.replace("sk-bob", "sk-robert"), "again: 9 keys")
    server.wait_until(lambda: statuses("bob", "robert") == {(401, 200)})
    reload(CONFIG + "oops", "the keys stay as they were")
    assert statuses("bob", "robert") == {(401, 200)}
    reload('model = "model"', "again: 0 keys")
    server.wait_until(lambda: statuses("robert", "plain-1") == {(401, 401)})
    reload(CONFIG.replace("sk-bob", "sk-robert"), "again: 9 keys")
    assert server.workers() == workers


def test_requests_at_once_are_counted_across_api_workers_and_freed_when_one_dies(server):
    assert {server.call(TEXT, SHORT, key("single"))[0] for _ in range(20)} == {200}
    endless = SHORT | {"max_tokens": 100_000, "stream": True}
    with contextlib.ExitStack() as stack:
        with through(server, "api-0"):
            assert stack.enter_context(server.open(TEXT, endless, key("single"))).status == 200
        with through(server, "api-1"), server.open(TEXT, SHORT, key("single")) as response:
            assert (response.status, response.headers["retry-after"]) == (429, "1")
        server.workers()["api-0"].kill()
        server.wait_until(lambda: "api-0 is back" in server.log)
    with through(server, "api-0"):  # which has the keys of now, not those of the start
        assert [server.call(TEXT, SHORT, key(name))[0] for name in ("single", "robert", "bob")] == [200, 200, 401]
