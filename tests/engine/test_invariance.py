"""The same request gives the same tokens and logprobs, bit for bit, whatever else is true of the engine."""

import json
import random

import pytest
from msgspec.structs import replace

from baton.request.commands import Cancel
from baton.request.generation import GuideSource, Sampling
from tests.engine.harness import Answer, prompt_of, request_of
from tests.support.models import SMOLLM

SCHEMA = {
    "type": "object",
    "properties": {"weather in Paris": {"enum": ["Oslo today", "Lima"]}, "days": {"type": "string", "maxLength": 9}},
    "required": ["weather in Paris", "days"],
    "additionalProperties": False,
}
GUIDE = GuideSource("json_schema", json.dumps(SCHEMA))
PENALISED = Sampling(seed=3, top_k=40, top_p=0.9, presence_penalty=1.5, frequency_penalty=0.5, repetition_penalty=1.3)
REQUESTS = [
    request_of(prompt_of(1), 40),
    request_of(prompt_of(70), 30, sampling=Sampling(temperature=0)),
    request_of(prompt_of(70), 30, sampling=Sampling(temperature=0)),
    request_of(prompt_of(48), 25, sampling=PENALISED),
    request_of(prompt_of(48), 25, sampling=PENALISED, choice=1),
    request_of(prompt_of(53) + prompt_of(20, 1), 12, prompt_logprobs=True),
    request_of(prompt_of(33, 2), 0, prompt_logprobs=True),
    request_of(prompt_of(17, 3), 70, guide=GUIDE),
    request_of(prompt_of(17, 3), 70, guide=GUIDE, logprobs=None),
    request_of(prompt_of(90, 4), 30, logprobs=None, sampling=Sampling(seed=9, min_p=0.05, logit_bias={7: 4.0})),
]


@pytest.fixture(params=["none", "int8", "int4"])
def quantize(request):
    return request.param


_alone = {}


@pytest.fixture
def alone(start, quantize):
    """Each request by itself, on an engine that has seen nothing else."""
    if quantize not in _alone:
        _alone[quantize] = [start(quantize=quantize).run(request) for request in REQUESTS]
    return _alone[quantize]


def test_the_requests_are_worth_comparing(alone):
    assert [len(answer.token_ids) for answer in alone[:7]] == [40, 30, 30, 25, 25, 12, 0]
    assert all(len(answer.logprobs) == len(answer.token_ids) for answer in alone[:8])
    assert len(set(alone[0].token_ids)) > 20
    assert alone[3].token_ids != alone[4].token_ids
    assert alone[7].finish == "stop"
    assert alone[7].token_ids == alone[8].token_ids


@pytest.mark.parametrize(("step_tokens", "threads"), [(1, 1), (7, 2), (16, 3), (4096, 2)])
def test_chunk_size_and_thread_count(start, quantize, alone, step_tokens, threads):
    engine = start(quantize=quantize, step_tokens=step_tokens, threads=threads)
    assert engine.finish(engine.submit(*REQUESTS)) == alone


@pytest.mark.parametrize("seed", range(3))
def test_batch_make_up(start, quantize, alone, seed):
    rng, engine, answers = random.Random(seed), start(quantize=quantize, step_tokens=24), {}
    for index in rng.sample(range(len(REQUESTS)), len(REQUESTS)):
        answers[index], stranger = engine.submit(REQUESTS[index], request_of(prompt_of(rng.randint(1, 60), index)))
        for _ in range(rng.randrange(8)):
            engine.turn()
        if rng.random() < 0.5:
            engine.tell(Cancel(engine.id_of(stranger)))
    assert engine.finish([answers[index] for index in sorted(answers)]) == alone


def test_prefix_hits(start, quantize, alone):
    engine = start(quantize=quantize)
    assert [engine.run(request) for request in REQUESTS] == alone
    again = [engine.run(request) for request in REQUESTS]
    assert again == alone
    assert [answer.starts[0].cached_tokens for answer in again[:7]] == [0, 69, 69, 47, 47, 0, 0]


def test_preemption(start, quantize, alone):
    engine = start(quantize=quantize, kv_tokens=160)
    for request, expected in zip(REQUESTS, alone, strict=True):
        (answer,) = engine.submit(request)
        while not answer.ended:
            engine.turn()
            if engine.status.running and engine.status.steps % 3 == 0:
                engine.engine.scheduler.preempt(engine.engine.scheduler.running[-1])
        assert answer == expected
    forced = engine.status.preemptions
    elder = request_of(prompt_of(2, 8), 150)
    assert engine.finish(engine.submit(elder, *REQUESTS[::-1], elder, *REQUESTS))[-len(REQUESTS) :] == alone
    assert engine.status.preemptions > forced > 0
    assert engine.status.pages_in_use == 0


def test_prefill_scores_equal_decode_scores(start, quantize, alone):
    request, decoded = REQUESTS[0], alone[0]
    scoring = replace(request, prompt=request.prompt + decoded.token_ids, max_tokens=0, prompt_logprobs=True)
    assert start(quantize=quantize).run(scoring).prompt_logprobs == decoded.logprobs


@pytest.mark.parametrize("index", [3, 5, 7, 8])
def test_resuming_from_every_offset(start, index):
    request = REQUESTS[index]
    whole, engine = start().run(request), start(kv_tokens=96)
    for offset in range(len(whole.token_ids) + 1):
        if offset % 2:
            engine.run(request_of(prompt_of(95, 9), 1))  # pushes everything else out of the cache
        rest = engine.run(replace(request, output=whole.token_ids[:offset]))
        assert rest == Answer(whole.token_ids[offset:], whole.logprobs[offset:], whole.prompt_logprobs, whole.finish)


def test_the_real_model_under_load(start):
    requests = [request_of(prompt_of(20 + 9 * index), 6, sampling=Sampling(seed=index)) for index in range(4)]
    single = start(model=SMOLLM, quantize="int8", threads=1)
    crowded = start(model=SMOLLM, quantize="int8", threads=2, step_tokens=13)
    assert crowded.finish(crowded.submit(*requests)) == [single.run(request) for request in requests[::-1]][::-1]
    assert single.engine.info.fingerprint == crowded.engine.info.fingerprint
