"""A step that is launched before the last one's tokens are known changes no bit."""

import random
import time

import pytest
from msgspec.structs import replace

from baton.guides.matcher import Matcher
from baton.request.commands import Cancel, Pause, PrepRecv, RemoteSend, Resume, StageWeights, UpdateWeights
from baton.request.generation import GuideSource
from tests.engine.harness import prompt_of, request_of
from tests.engine.late import LateStep
from tests.engine.test_layer_kinds import KINDS
from tests.engine.test_speculation import MORE, use_oracle
from tests.support.lora_files import write_lora
from tests.support.models import tiny_llama, write_tiny_llama
from tests.support.servers import wait_for

REQUEST = request_of(prompt_of(20), 12)
ALL = [*MORE, replace(MORE[3], adapter="mine")]


@pytest.fixture(scope="module", params=["full", "windows"])
def settings(request, tmp_path_factory):
    model = write_tiny_llama(tmp_path_factory.mktemp("model"), **KINDS.get(request.param, {}))
    return {"model": model, "adapters": {"mine": write_lora(tmp_path_factory.mktemp("adapter"), 1)}}


_alone = {}


@pytest.fixture
def alone(start, settings):
    if (model := settings["model"]) not in _alone:
        engine = start(**settings)
        _alone[model] = [engine.run(request) for request in ALL]
    return _alone[model]


def queue_of(engine):
    return engine.engine._runner.executor.queue


def test_the_device_always_has_a_step_and_none_is_wasted_on_an_end_that_is_known(start):
    engine = start(late=True)
    (answer,) = engine.submit(REQUEST)
    for turn in range(REQUEST.max_tokens):
        engine.turn()
        assert (len(answer.token_ids), len(queue_of(engine))) == (turn, 1)
    engine.turn()
    assert (answer, len(queue_of(engine)), engine.turn()) == (start().run(REQUEST), 0, False)


@pytest.mark.parametrize("seed", range(6))
def test_arrivals_cancellations_preemptions_drafts_and_late_masks(start, settings, alone, monkeypatch, seed):
    rng, answers, ready = random.Random(seed), {}, Matcher.ready
    use_oracle(monkeypatch, ALL, alone)
    monkeypatch.setattr(Matcher, "ready", lambda self: rng.random() < 0.8 and ready(self))
    speculate, kv_tokens = ["off", "auto"][seed % 2], rng.choice([224, 2048])
    engine = start(late=True, step_tokens=rng.choice([7, 40]), kv_tokens=kv_tokens, speculate=speculate, **settings)
    scheduler, ahead = engine.engine.scheduler, 0
    for index in rng.sample(range(len(ALL)), len(ALL)):
        stranger, answers[index] = engine.submit(replace(ALL[index], choice=7), ALL[index])
        for _ in range(rng.randrange(20)):
            engine.turn()
            ahead += scheduler.latest.ahead
            if scheduler.running and rng.random() < 0.1:
                scheduler.preempt(rng.choice(scheduler.running))
        engine.tell(Cancel(engine.id_of(stranger)))
    assert engine.finish([answers[index] for index in sorted(answers)]) == alone
    assert ahead > 10
    assert (engine.status.accepted_tokens > 0) == (speculate == "auto")


def test_a_mask_that_is_put_off_holds_up_only_its_own_stream(start, monkeypatch):
    engine, request = start(late=True), request_of(prompt_of(9), 12, guide=GuideSource("regex", "[a-z]{99}"))
    expected, ready = start().run(request), Matcher.ready
    monkeypatch.setattr(Matcher, "ready", lambda self: self.position < 3 and ready(self))
    (guided,) = engine.submit(request)
    engine.until(lambda: guided.token_ids)
    engine.run(REQUEST)
    assert len(guided.token_ids) == 3
    monkeypatch.undo()
    assert engine.finish([guided]) == [expected]


def test_a_token_too_many_leaves_the_cached_prefix_whole(start, settings):
    reference, engine = start(**settings), start(late=True, **settings)
    text = reference.run(request := request_of(prompt_of(40), 30)).token_ids
    for length in (8, 9, 10, 25):  # the token too many lies last in a page, first, and within
        assert engine.run(replace(request, stop_token_ids=[text[length - 1]])).token_ids == text[:length]
        follower = request_of([*request.prompt, *text[: length - 1], 7, 7])
        answer = engine.run(follower)
        assert (answer, answer.starts[0].cached_tokens) == (reference.run(follower), 39 + length)


def test_a_hand_off_is_not_overwritten_by_a_step_that_was_given_up(start):
    prefill, decode, request = start(late=True), start(late=True), request_of(prompt_of(40, 1))
    (cancelled,) = decode.submit(REQUEST)
    decode.turn()
    decode.tell(Cancel(decode.id_of(cancelled)))
    decode.fleet.remove(decode)  # its thread receives, while its loop stands still
    prefill.ask(RemoteSend, request.prompt[:-1], 0, decode.ask(PrepRecv, "lease", request.prompt[:-1]).lease)
    decode.fleet.append(decode)
    answer = decode.run(request, "lease")
    assert (answer, answer.starts[0].cached_tokens) == (start().run(request), 39)


def test_a_send_takes_no_page_that_a_queued_step_has_yet_to_fill(start, monkeypatch):
    wait = LateStep.wait
    monkeypatch.setattr(LateStep, "wait", lambda self: time.sleep(0.01) or wait(self))  # the send's thread goes first
    prefill, decode, request = start(late=True, step_tokens=80), start(), request_of(prompt_of(130, 1))
    prefill.submit(request)
    prefill.turn()
    lease = decode.ask(PrepRecv, "lease", request.prompt[:-1]).lease
    send = prefill.begin(RemoteSend, request.prompt[:-1], 0, lease)
    wait_for(lambda: prefill.control.poll(thorough=True) or prefill.engine.scheduler.waiting)
    prefill.reply(send)  # it shares the pages that the prompt's second step fills
    assert decode.run(request, "lease") == start().run(request)


@pytest.mark.parametrize("change", ["pause", "weights"])
def test_the_step_under_way_ends_before_a_change(start, change):
    engine, old = start(late=True), start().run(REQUEST)
    engine.ask(StageWeights, tiny_llama(1))
    (answer,) = engine.submit(REQUEST)
    engine.until(lambda: len(answer.token_ids) == 5)
    engine.ask(Pause, False) if change == "pause" else engine.ask(UpdateWeights, 1, False)
    assert answer.logprobs == old.logprobs[:6]
    engine.ask(Resume)
    rest = start(model=tiny_llama(int(change == "weights"))).run(replace(REQUEST, output=old.token_ids[:6]))
    assert engine.finish([answer])[0].logprobs[6:] == rest.logprobs
