"""Every promise, for a model with each kind of layer cache. The reference is a request alone on a fresh engine."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from baton import models
from baton.backends import ops
from baton.backends.network import Network
from baton.engine.handoff import sender
from baton.request.commands import Cancel, Drain, PrepRecv, RemoteSend
from tests.engine.harness import prompt_of, request_of
from tests.engine.test_invariance import REQUESTS
from tests.engine.test_speculation import use_oracle
from tests.support.models import write_tiny_llama

LONG = request_of(prompt_of(600, 5), 30)
ALL = [*REQUESTS, LONG]


def hybrid(build):
    """Full KV, a window, a layer that shares each, and a recurrent state."""
    random = np.random.default_rng(0)

    def linear(x, rows, residual=None):
        weights = random.standard_normal((rows, x.width), np.float32) * np.float32(1.5 / x.width**0.5)
        return ops.Linear(ops.Norm(x, np.ones(x.width, np.float32), 1e-5), build.loader.matrix([weights]), residual)

    x, rope = ops.Embed(build.table("model.embed_tokens", 512, 128)), ops.Rope(np.float32(0.7 ** np.arange(8)))
    for window in (None, 24):
        first = ops.Attend(linear(x, 128), 4, 2, 16, 0.25, rope, window)
        x = linear(first, 128, x)
        x = linear(ops.Attend(linear(x, 64), 4, 2, 16, 0.25, rope, window, shares=first), 128, x)
        x = linear(ops.Convolve(x, random.standard_normal((4, 128), np.float32)), 128, x)
    return Network(ops.Norm(x, np.ones(128, np.float32), 1e-5), build.table("lm_head", 512, 128), 4096)


KINDS = {
    "windows": {"architectures": None, "model_type": "mistral", "sliding_window": 24},
    "hybrid": {"architectures": None, "model_type": "hybrid"},
}


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(models._FAMILIES, "hybrid", hybrid)
        yield write_tiny_llama(tmp_path_factory.mktemp("model"), **KINDS[request.param])


_alone = {}


@pytest.fixture
def alone(start, model):
    if model not in _alone:
        _alone[model] = [start(model=model).run(request) for request in ALL]
    return _alone[model]


@pytest.mark.parametrize(("step_tokens", "threads", "states"), [(1, 1, None), (7, 2, 2), (4096, 3, 1), (None, 1, 5)])
def test_batches_chunks_and_few_states(start, model, alone, step_tokens, threads, states):
    engine = start(model=model, step_tokens=step_tokens, threads=threads, states=states)
    assert engine.finish(engine.submit(*ALL)) == alone


def test_a_repeat_a_next_turn_and_a_shared_system_prompt_are_prefix_hits(start, model, alone):
    engine = start(model=model)
    assert [engine.run(request) for request in ALL] == alone
    system = [*prompt_of(100, 7), 2]  # 2 ends a message
    for prompt, cached in [
        (LONG.prompt, 592),
        (LONG.prompt + alone[-1].token_ids + [5, 6], 629),
        (LONG.prompt[:550], 512),
        (system + prompt_of(50, 8), 0),
        (system + prompt_of(50, 9), 96),
    ]:
        answer = engine.run(request := request_of(prompt))
        assert (answer, answer.starts[0].cached_tokens) == (start(model=model).run(request), cached)


def test_preemption(start, model, alone):
    engine, rng = start(model=model, kv_tokens=704, step_tokens=90), random.Random(0)
    answers, scheduler = engine.submit(*ALL), engine.engine.scheduler
    while not all(answer.ended for answer in answers):
        engine.turn()
        if scheduler.running and rng.random() < 0.3:
            scheduler.preempt(rng.choice(scheduler.running))
        if rng.random() < 0.05:
            scheduler.pool.forget_cached()
    assert answers == alone


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_hand_off_and_a_drain_bring_the_state(start, model, monkeypatch, backend):
    monkeypatch.setattr(sender, "CHUNK_BYTES", 9000)
    first, second, third, reference = (start(model=model, backend=backend) for _ in range(4))
    request = request_of(prompt_of(75), 16)
    tokens, whole = request.prompt[:-1], reference.run(request)
    first.ask(RemoteSend, tokens, 0, second.ask(PrepRecv, "lease", tokens).lease)
    (begun,) = second.submit(request, lease="lease")
    second.until(lambda: len(begun.token_ids) == 9)
    second.ask(Drain)
    tokens = (request.prompt + begun.token_ids)[:-1]
    second.ask(RemoteSend, tokens, 0, third.ask(PrepRecv, "lease", tokens).lease)
    rest = third.run(replace(request, output=begun.token_ids), "lease")
    assert begun.logprobs + rest.logprobs == whole.logprobs
    planned_ahead = second.engine._runner.executor.queues  # a drain ends that step too
    computed = [engine.status.computed_tokens for engine in (first, second, third)]
    assert computed == ([74, 10, 6] if planned_ahead else [74, 9, 7])


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("copying", ["read", "read_state"])
def test_a_send_that_is_cancelled_during_a_copy_sends_no_more(start, model, backend, copying):
    prefill, decode, reference = (start(model=model, backend=backend) for _ in range(3))
    request, other = request_of(prompt_of(75), 16), prompt_of(20, 1)
    tokens = request.prompt[:-1]
    send = prefill.begin(RemoteSend, tokens, 0, decode.ask(PrepRecv, "lease", tokens).lease)
    with prefill.sender_held_in(copying):
        prefill.tell(Cancel(send))
        prefill.turn()
    prefill.ask(RemoteSend, other, 0, decode.ask(PrepRecv, "next", other).lease)  # it arrives after all of the first
    assert decode.run(request, "lease") == reference.run(request)


def test_drafts_are_taken_back(start, model, alone, monkeypatch):
    use_oracle(monkeypatch, ALL, alone)
    engine = start(model=model, speculate="auto")
    assert [engine.run(request) for request in ALL] == alone
    assert 0 < engine.status.accepted_tokens < engine.status.drafted_tokens
