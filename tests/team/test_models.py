"""Several models on one real server: choosing, loading, unloading and failing."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.lora_files import write_lora
from tests.support.models import tiny_llama, write_tiny_llama
from tests.support.servers import is_gone, run_baton, running

TEXT = "/v1/completions"
SHORT = {"prompt": [5, 6, 7], "max_tokens": 8, "seed": 1, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 100_000, "stream": True}
# A tiny model's weights take 853,248 bytes, so two fit.
CONFIG = """
threads = 1
max-weight-bytes = 2_000_000
sampling-defaults = { max_tokens = 3, temperature = 0 }
[models.fixed]
model = "0"
aliases = ["gpt-4o"]
sampling-defaults = { max_tokens = 5 }
[models.first]
model = "1"
load = "on-demand"
[models.second]
model = "0"
load = "on-demand"
[models.brief]
model = "1"
load = "on-demand"
idle-timeout = 0.2
lora = { tuned = "adapter" }
kv-disk = "kv"
[models.large]
model = "1"
engines = 2
load = "on-demand"
[models.broken]
model = "broken"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed in (0, 1):
        write_tiny_llama(folder / str(seed), seed, max_position_embeddings=131_072)
    write_lora(folder / "adapter", 0)
    (folder / "broken").mkdir()
    (folder / "baton.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags, env = ("--config", folder / "baton.toml"), {"BATON_CLUSTER_KEY": "inner"}
    with running("serve", *flags, env=env, ready=lambda server: "is ready" in server.log) as server:
        yield server


def text_of(server, model):
    status, reply = server.call(TEXT, SHORT | {"model": model})
    assert status == 200, reply
    return reply["choices"][0]["text"]


def engines(server):
    return sorted(name for name in server.workers() if name.startswith("engine"))


def test_all_are_listed_and_only_those_of_the_start_are_loaded(server):
    names = ["fixed", "gpt-4o", "first", "second", "brief", "tuned", "large", "broken"]
    assert [card["id"] for card in server.call("/v1/models")[1]["data"]] == names
    assert engines(server) == ["engine-0"] and server.healthy()
    assert "first: loads on first use" in server.log and "broken: FAILED" in server.log
    status, reply = server.call(TEXT, SHORT | {"model": "third"})
    assert status == 404 and all(f"`{name}`" in reply["error"]["message"] for name in names)
    assert server.call(TEXT, SHORT)[1]["error"]["param"] == "model"


def test_an_alias_is_its_model_with_that_models_defaults_over_the_servers(server):
    replies = [server.call(TEXT, {"model": name, "prompt": [5], "ignore_eos": True})[1] for name in ("fixed", "gpt-4o")]
    assert [(reply["model"], reply["usage"]["completion_tokens"]) for reply in replies] == [("fixed", 5)] * 2
    assert replies[0]["choices"] == replies[1]["choices"]  # greedy, as the top of the file says


def test_requests_wait_while_their_model_loads(server):
    with ThreadPoolExecutor(4) as pool:
        (text,) = set(pool.map(lambda _: text_of(server, "first"), range(4)))
    assert text != text_of(server, "fixed")
    assert server.log.count("loading first") == 1 and engines(server) == ["engine-0", "engine-1"]


def test_a_model_gives_way_for_memory_but_never_under_a_running_request(server):
    with ThreadPoolExecutor(1) as pool:
        with server.open(TEXT, ENDLESS | {"model": "first"}) as stream:
            busy = server.workers()["engine-1"]
            waiting = pool.submit(text_of, server, "second")
            server.wait_until(lambda: "sizing-engine-2" in server.workers())
            server.wait_until(lambda: "sizing-engine-2" not in server.workers())
            goal = server.metric("baton_generated_tokens_total") + 500
            server.wait_until(lambda: stream.read(4096) and server.metric("baton_generated_tokens_total") > goal)
            assert not waiting.done() and engines(server) == ["engine-0", "engine-1"]
        assert waiting.result() == text_of(server, "fixed")
    assert is_gone(busy) and engines(server) == ["engine-0", "engine-2"]


def test_an_idle_model_is_unloaded_and_comes_back_with_its_adapters_and_its_prefixes(server, folder):
    body = SHORT | {"model": "tuned", "prompt": list(range(10, 300))}
    with server.open(TEXT, ENDLESS | {"model": "brief"}):  # which keeps it loaded meanwhile
        before, base = server.call(TEXT, body)[1], server.call(TEXT, body | {"model": "brief"})[1]
        late = {"model": "brief", "lora_name": "late", "lora_path": str(folder / "adapter")}
        assert server.call("/v1/load_lora_adapter", late, {"x-api-key": "inner"})[0] == 200
    assert before["model"] == "tuned" and before["choices"] != base["choices"]
    server.wait_until(lambda: "unloading brief: it has been idle" in server.log and engines(server) == ["engine-0"])
    assert [engine["name"] for engine in server.call("/fleet")[1]["engines"]] == ["engine-0"]
    after = server.call(TEXT, body | {"model": "late"})[1]
    assert after["choices"] == before["choices"] and after["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256


def test_a_model_that_cannot_load_says_why_and_is_tried_again(server, folder):
    status, reply = server.call(TEXT, SHORT | {"model": "large"})
    assert status == 503 and "--max-weight-bytes 2000000" in reply["error"]["message"]
    status, reply = server.call(TEXT, SHORT | {"model": "broken"})
    assert status == 503 and "config.json" in reply["error"]["message"]
    shutil.copytree(folder / "0", folder / "broken", dirs_exist_ok=True)
    server.wait_until(lambda: server.call(TEXT, SHORT | {"model": "broken"})[0] == 200)
    assert text_of(server, "broken") == text_of(server, "fixed") and "Traceback" not in server.log


def test_models_on_the_command_line_and_one_engines_death():
    a, b = tiny_llama(0), tiny_llama(1)
    with running("serve", a, b, "--api-key", "x", "--api-key", "y", "--threads", 1) as server:

        def ask(model, key):
            reply = server.call(TEXT, SHORT | {"model": model}, {"x-api-key": key})[1]
            return reply["model"], reply["choices"][0]["text"]

        before = ask(a, "x"), ask(b, "y")
        assert before[0][1] != before[1][1] and [model for model, _ in before] == [a, b]
        server.workers()["engine-0"].kill()
        assert ask(b, "x") == before[1] and server.healthy() and ask(a, "y") == before[0]


def test_the_command_ends_with_one_line_if_no_model_loads(tmp_path):
    result = run_baton("serve", tmp_path, tmp_path / "nowhere", "--port", 0)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "config.json" in line and "nowhere" in line
