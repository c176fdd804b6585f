"""The fields that say for whom a request is, and those that ask for more than its text."""

import json
import logging

import pytest
from msgspec.structs import replace

from baton.api.openai import llm_endpoints
from baton.frontend import Frontends, Options
from baton.request.events import Logprob, Tokens
from baton.text.tokenizer import Tokenizer
from tests.api.harness import ScriptedRouter, says, serving, started
from tests.support.models import EOS_ID

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"model": "a", "messages": [{"role": "user", "content": "Hello"}], "prompt": "Hello"}


@pytest.fixture(scope="module")
def router():
    router = ScriptedRouter("a", "opinionated", "overruled")
    router.models["a"] = replace(router.models["a"], adapters={"tuned": "fp-tuned"})
    for name in ("opinionated", "overruled"):
        own = {"eos_token_id": [EOS_ID], "temperature": 0.6, "top_k": 20, "top_p": 7, "min_p": "x", "do_sample": True}
        router.models[name].files["generation_config.json"] = json.dumps(own)
    return router


@pytest.fixture(scope="module")
def site(router):
    with serving(llm_endpoints(Frontends(router, None, {"overruled": Options(temperature=0.25)}))) as site:
        yield site


@pytest.fixture
def sent(router, site):
    """The requests that a body becomes."""
    router.script = says("Hi")

    def send(path, **fields):
        reply = site.send("POST", path, HELLO | fields)
        assert reply.status == 200, reply.data
        return router.generations[-1].requests

    return send


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_fields_reach_the_engine(sent, path):
    (request,) = sent(path, priority=-3, user="ann", processed_logprobs=True, max_tokens=-1)
    assert (request.priority, request.user, request.processed_logprobs) == (-3, "ann", True)
    assert request.max_tokens == 1024 - len(request.prompt)
    (plain,) = sent(path)
    assert (plain.priority, plain.user, plain.processed_logprobs, plain.cache_salt) == (0, "", False, "")
    salts = [sent(path, cache_salt=salt)[0].cache_salt for salt in ("x", "x", "y", "x" * 100_000)]
    assert salts[0] == salts[1] and len(set(salts)) == 3 and {len(salt) for salt in salts} == {64}


def test_an_adapter_is_a_model_by_name(sent, site):
    (request,) = sent(CHAT, model="tuned")
    assert (request.model, request.adapter) == ("a", "tuned") and sent(CHAT)[0].adapter == ""
    assert site.send("POST", TEXT, HELLO | {"model": "tuned"}).json["model"] == "tuned"
    cards = {card["id"]: card["parent"] for card in site.send("GET", "/v1/models").json["data"]}
    assert cards == {"a": None, "tuned": "a", "opinionated": None, "overruled": None}


def test_a_chat_gets_the_models_own_settings_under_the_servers(sent, caplog):
    def settings(path, **fields):
        sampling = sent(path, **fields)[0].sampling
        return sampling.temperature, sampling.top_k, sampling.top_p

    with caplog.at_level(logging.INFO):
        assert settings(CHAT, model="overruled") == (0.25, 20, 1)
    assert "temperature=0.25 (this server's), top_k=20 (the model's own, in chats)" in caplog.text
    assert settings(CHAT, model="opinionated") == (0.6, 20, 1)
    assert settings(CHAT, model="opinionated", top_k=0, temperature=1) == (1, 0, 1)
    assert settings(TEXT, model="opinionated") == (1, 0, 1)


def test_replies_name_their_weights_and_say_when_they_were_mixed(router, site):
    async def script(requests):
        (request,) = requests
        yield [started(request, version=3), Tokens(request.id, [100])]
        yield [started(request, version=4), Tokens(request.id, [101])]
        yield [Tokens(request.id, [EOS_ID], None, "stop")]

    router.script = script
    reply = site.send("POST", CHAT, HELLO).json
    assert (reply["weight_version"], reply["weight_versions"]) == (4, [3, 4])
    chunks = list(site.client().completions.create(model="a", prompt="x", stream=True))
    assert [chunk.weight_version for chunk in chunks] == [3, 4, 4] and chunks[-1].weight_versions == [3, 4]
    router.script = says("Hi")
    reply = site.send("POST", CHAT, HELLO).json
    assert reply["weight_version"] == 0 and "weight_versions" not in reply


def test_choices_share_their_settings(sent):
    requests = sent(TEXT, prompt=["a", "b"], n=3, seed=1, logit_bias={"5": 1})
    assert len({id(request.sampling) for request in requests}) == 1
    requests = sent(TEXT, prompt=["a", "a"], n=3, logit_bias={"5": 1})
    assert len({id(request.sampling.logit_bias) for request in requests}) == 1
    assert len({request.sampling.seed for request in requests}) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_scored_once_for_all_its_choices_whichever_starts_first(router, site, stream):
    async def script(requests):
        for request in reversed(requests):
            scores = [Logprob(-float(token), []) for token in request.prompt[1:]] if request.prompt_logprobs else None
            yield [replace(started(request), prompt_logprobs=scores)]
            yield [Tokens(request.id, [], [], "length")]

    router.script = script
    fields = {"prompt": [[5, 6, 7], [8, 9]], "n": 3, "echo": True, "logprobs": 0, "max_tokens": 0}
    reply = site.client().completions.create(model="a", stream=stream, **fields)
    parts = [part for chunk in (reply if stream else [reply]) for part in chunk.choices if part.logprobs.tokens]
    scores = {part.index: part.logprobs.token_logprobs for part in parts}
    assert [scores[index] for index in range(6)] == [[None, -6, -7]] * 3 + [[None, -9]] * 3
    assert [request.prompt_logprobs for request in router.generations[-1].requests] == [True, False, False] * 2


def test_the_first_prompt_that_is_too_long_ends_the_tokenizing(sent, site, monkeypatch):
    sizes, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text, add: sizes.append(len(text)) or encode(self, text, add))
    for length in (5000, 500_000):
        sizes.clear()
        reply = site.send("POST", TEXT, HELLO | {"prompt": ["x" * length] * 25})
        assert reply.error["code"] == "context_length_exceeded" and sum(sizes) < 10_000


def test_prompt_logprobs_have_vllms_shape_and_the_values_of_echo(tiny):
    body = {"prompt": [5, 60, 70, 80], "max_tokens": 2, "temperature": 0}
    echoed = tiny.call(TEXT, body | {"echo": True, "logprobs": 2})[1]["choices"][0]["logprobs"]
    first, second = tiny.call(TEXT, body | {"prompt_logprobs": 2, "logprobs": 0, "n": 2})[1]["choices"]
    none, *scores = first["prompt_logprobs"]
    assert none is None and second["prompt_logprobs"] == first["prompt_logprobs"]
    assert [len(top) for top in first["logprobs"]["top_logprobs"]] == [1, 1]
    for position, (token, entries) in enumerate(zip(body["prompt"][1:], scores, strict=True), 1):
        assert entries[str(token)]["logprob"] == echoed["token_logprobs"][position]
        assert {e["decoded_token"]: e["logprob"] for e in entries.values()} == echoed["top_logprobs"][position]
        assert {1, 2} <= {entry["rank"] for entry in entries.values()}
    fields = {"messages": HELLO["messages"], "max_tokens": 1, "prompt_logprobs": 0, "return_token_ids": True}
    reply = tiny.call(CHAT, fields)[1]
    assert [int(*entries) for entries in reply["prompt_logprobs"][1:]] == reply["prompt_token_ids"][1:]
    assert reply["choices"][0]["logprobs"] is None
