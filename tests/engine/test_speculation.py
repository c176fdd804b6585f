"""Drafts change how many steps a reply takes, and nothing else."""

import math
import random

import pytest
from msgspec.structs import replace

from baton.engine import generation
from baton.engine.drafter import Lookup
from baton.request.generation import GuideSource, Sampling
from tests.engine.harness import prompt_of, request_of
from tests.engine.test_invariance import PENALISED, REQUESTS
from tests.support.models import tiny_llama
from tests.support.servers import running, wait_for

LOOP = Sampling(temperature=0, logit_bias=dict.fromkeys((7, 8), 100.0))
MORE = [
    *REQUESTS,
    request_of(prompt_of(30, 6), 60, sampling=PENALISED, processed_logprobs=True),
    request_of(prompt_of(30, 6), 60, guide=GuideSource("regex", "([a-z]{1,9} and then ){3}"), processed_logprobs=True),
    request_of(prompt_of(5, 7), 200, ignore_eos=False, stop_token_ids=list(range(100, 110))),
]


def use_oracle(monkeypatch, requests, answers):
    """Drafts come from the right answers, with a wrong token now and then, and run on past their ends."""
    texts, rng = (
        [request.prompt + answer.token_ids for request, answer in zip(requests, answers, strict=True)],
        random.Random(0),
    )

    class Oracle:
        def guess(self, tokens):
            self.rest = next((text[len(tokens) :] for text in texts if text[: len(tokens)] == tokens), [])
            return 0.99

        def draft(self, length):
            return [
                token if rng.random() < 0.85 else rng.randrange(500) for token in (self.rest + [9] * length)[:length]
            ]

    monkeypatch.setattr(generation, "Lookup", Oracle)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_any_drafter_is_exact(start, monkeypatch, backend):
    requests = MORE if backend == "cpu" else MORE[-3:-1]
    plain = start(backend=backend)
    expected = [plain.run(request) for request in requests]
    use_oracle(monkeypatch, requests, expected)
    engine = start(backend=backend, speculate="auto", kv_tokens=256)
    engine.engine.scheduler.pace.observe = lambda *_, **__: None  # so that no clock decides what is drafted
    assert [engine.run(request) for request in requests] == expected
    assert engine.status.steps < 0.6 * plain.status.steps
    assert engine.finish(engine.submit(*requests)) == expected
    assert 0 < engine.status.accepted_tokens < engine.status.drafted_tokens
    assert plain.status.drafted_tokens == 0


def test_a_reply_that_repeats_itself_takes_few_steps_from_any_offset(start):
    request = request_of(prompt_of(9), 200, sampling=replace(LOOP, logit_bias={7: 100.0}))
    whole, engine = start().run(request), start(speculate="auto")
    engine.engine.scheduler.pace.observe = lambda *_, **__: None
    assert engine.run(request) == whole
    assert engine.status.steps < 50
    assert engine.run(replace(request, output=whole.token_ids[:77])).logprobs == whole.logprobs[77:]


def test_a_reply_may_end_anywhere_in_a_draft_or_just_after_one(start):
    rng, plain, engine = random.Random(0), start(kv_tokens=256), start(speculate="auto", kv_tokens=256)
    engine.engine.scheduler.pace.observe = lambda *_, **__: None
    requests = [request_of([7] * 20, count, sampling=replace(LOOP, logit_bias={7: 100.0})) for count in range(1, 40)]
    for seed in range(60):  # replies that mostly repeat one token
        sampling = Sampling(seed=seed, logit_bias={7: 100.0, 8: rng.uniform(90, 100)})
        requests.append(request_of(prompt_of(rng.randrange(1, 150), seed), rng.randrange(1, 100), sampling=sampling))
    expected = plain.finish(plain.submit(*requests))
    assert [engine.run(request) for request in requests] == expected
    assert 0 < engine.status.accepted_tokens < engine.status.drafted_tokens
    for first in range(0, len(requests), 3):
        assert engine.finish(engine.submit(*requests[first : first + 3])) == expected[first : first + 3]


def test_a_server_drafts_by_default_and_a_stop_string_cuts_within_a_draft():
    body = {"prompt": [5], "max_tokens": 300, "logit_bias": {"40": 100}, "logprobs": 1, "seed": 1}
    with running("serve", tiny_llama()) as auto, running("serve", tiny_llama(), "--speculate", "off") as off:
        piece = off.call("/v1/completions", body | {"max_tokens": 1})[1]["choices"][0]["text"]
        for repeats in (97, 200):
            ours, plain = (each.call("/v1/completions", body | {"stop": piece * repeats})[1] for each in (auto, off))
            assert ours["choices"] == plain["choices"]
            assert ours["usage"]["completion_tokens"] == repeats
        wait_for(lambda: auto.metric("baton_accepted_tokens_total"), what="accepted tokens")
        assert off.metric("baton_drafted_tokens_total") == 0


def test_a_full_batch_drafts_nothing(start):
    engine = start(speculate="auto")
    engine.engine.scheduler.pace.observe = lambda *_, **__: None
    engine.finish(engine.submit(*[request_of([5], 8, sampling=replace(LOOP, logit_bias={7: 100.0}))] * 64))
    assert engine.status.drafted_tokens <= 64  # as the last ones end


def test_processed_logprobs_are_those_of_the_distribution_that_is_drawn_from(start):
    for backend in ("cpu", "torch"):
        request = request_of(prompt_of(9), 6, sampling=Sampling(seed=1, temperature=0.5, top_k=3), logprobs=5)
        engine = start(backend=backend)
        raw, processed = engine.run(request), engine.run(replace(request, processed_logprobs=True))
        assert raw.token_ids == processed.token_ids
        for token, before, after in zip(raw.token_ids, raw.logprobs, processed.logprobs, strict=True):
            total = math.log(sum(math.exp(2 * value) for _, value in before.top[:3]))
            assert dict(after.top) == pytest.approx({id: 2 * value - total for id, value in before.top[:3]}, abs=1e-5)
            assert after.value == dict(after.top)[token]


def test_the_lookup_follows_a_copy_and_learns_how_far_to_trust_it():
    source, drafter = prompt_of(300), Lookup()
    tokens = [*source, 1, 2]
    assert drafter.guess(tokens) == 0
    chances = []
    for token in source[50:150]:
        tokens.append(token)
        chances.append(drafter.guess(tokens))
    assert drafter.draft(20) == source[150:170]
    assert chances[1] < 0.5 < 0.95 < chances[-1]
    rng, tokens, drafter = random.Random(0), [], Lookup()
    for _ in range(400):
        tokens.append(rng.randrange(12))
        chances.append(drafter.guess(tokens))
    assert sorted(chances[-100:])[90] < 0.25


def test_the_lookup_matches_whole_ids_and_goes_on_with_a_loop():
    assert Lookup().guess([256, 512, 0, 9, 1, 2]) == 0  # the bytes of 1, 2 are in there, one byte along
    drafter = Lookup()
    assert drafter.guess([4, 5, 6, 4, 5]) > 0
    assert drafter.draft(7) == [6, 4, 5, 6, 4, 5, 6]
