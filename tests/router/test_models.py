"""`baton route` over a server with several models, and what crosses to it."""

import json

import pytest

from tests.router.fleets import AUTH, COMPLETIONS, ENV, Fleet, name_of
from tests.support.models import TOKENS, tiny_llama
from tests.support.servers import running

BODY = {"prompt": [5, 6, 7], "max_tokens": 4, "seed": 1, "logprobs": 1}
CONFIG = """
version = 1
threads = 1
kv-tokens = 8192
[models.one]
model = "{}"
aliases = ["first"]
[models.two]
model = "{}"
[models.lazy]
model = "{}"
load = "on-demand"
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    (config := tmp_path_factory.mktemp("models") / "baton.toml").write_text(CONFIG.format(*map(tiny_llama, range(3))))
    with (
        running("serve", "--config", config, "--api-workers", 2, "--log-format", "json", env=ENV) as server,
        running("route", "--engine", server.url, env=ENV) as front,
    ):
        yield Fleet(front, {name_of(server): server})


def test_every_model_and_alias_is_reached_and_one_loads_on_first_use(fleet):
    ((name, server),) = fleet.servers.items()
    states = {engine: details["state"] for engine, details in fleet.engines().items()}
    assert states == {name: "up", f"{name}/two": "up", f"{name}/lazy": "unloaded"}
    assert [card["id"] for card in fleet.front.call("/v1/models")[1]["data"]] == ["one", "first", "two", "lazy"]
    texts = []
    for model in ("lazy", "two", "one", "first"):
        routed, direct = (each.call(COMPLETIONS, BODY | {"model": model})[1] for each in (fleet.front, server))
        assert routed["choices"] == direct["choices"]
        texts.append(str(routed["choices"]))
    assert len(set(texts)) == 3
    assert 'baton_engine_up{engine="' + name + '/two",model="two"} 1' in fleet.front.call("/metrics")[1]


def test_updates_and_pauses_touch_only_their_model(fleet):
    assert fleet.front.call("/control/weights", {"path": tiny_llama(3)}, AUTH)[0] == 400
    fleet.control("weights", path=tiny_llama(3), model="two")
    versions = [fleet.front.call(COMPLETIONS, BODY | {"model": model})[1]["weight_version"] for model in ("one", "two")]
    assert versions == [0, 1]
    paused = fleet.control("pause", model="first")["engines"]
    assert [engine["models"] for engine in paused if engine["state"] == "paused"] == [["one"]]
    fleet.control("resume")


def test_the_servers_log_has_a_routed_requests_counts_and_times(fleet):
    (server,) = fleet.servers.values()
    fleet.front.call(COMPLETIONS, BODY | {"model": "two", "max_tokens": 7, "ignore_eos": True})

    def line():
        lines = (json.loads(line) for line in server.log.splitlines() if "/engine/generate" in line)
        return next((fields for fields in lines if fields.get("tokens") == 7), None)

    fields = server.wait_until(line)
    assert (fields["model"], fields["prompt_tokens"], fields["finish"]) == ("two", 3, "length")
    assert fields["prompt_ms"] > 0


def test_choices_with_large_parts_answer_the_same_through_a_router(fleet):
    (server,) = fleet.servers.values()
    bias = {str(token): token % 7 for token in range(TOKENS)}
    body = BODY | {"model": "one", "prompt": [5 + n % 90 for n in range(600)], "n": 12, "logit_bias": bias}
    routed, direct = (each.call(COMPLETIONS, body)[1]["choices"] for each in (fleet.front, server))
    assert routed == direct and routed[0] == server.call(COMPLETIONS, body | {"n": 1})[1]["choices"][0]
    assert "/engine/share" in server.call("/metrics")[1]
