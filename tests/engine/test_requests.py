"""How requests are admitted, guided, ended and refused."""

import json
import re

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import save_file

from baton.engine import generation
from baton.engine.model import token_ids
from baton.guides import budget
from baton.request.commands import Cancel, Drain, Generate, Pause, Resume
from baton.request.errors import Conflict, Draining, InvalidRequest, Overloaded, SetupError
from baton.request.generation import GuideSource, Sampling
from baton.text.tokenizer import Tokenizer
from tests.engine.harness import prompt_of, request_of
from tests.support.models import EOS_ID, SMOLLM, TOKENS, tiny_llama, tiny_llama_arrays, write_tiny_llama

GOOD = request_of(prompt_of(20))
LONG = request_of(prompt_of(20), 200)


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"prompt": []}, "prompt", "at least one"),
        ({"prompt": [5, TOKENS]}, "prompt", "0 to 499"),
        ({"prompt": [-1]}, "prompt", "-1"),
        ({"prompt": [5] * 300}, "prompt", "300 tokens, and the KV pool holds at most 256"),
        ({"max_tokens": 237}, "max_tokens", "257"),
        ({"max_tokens": -1}, "max_tokens", "at least 0"),
        ({"output": [5] * 21}, "max_tokens", "at least 21"),
        ({"output": [2**40]}, "output", "0 to 499"),
        ({"stop_token_ids": [TOKENS]}, "stop_token_ids", "0 to 499"),
        ({"logprobs": 21}, "logprobs", "20"),
        ({"choice": -1}, "choice", "between"),
        ({"sampling": Sampling(logit_bias={TOKENS: 1.0})}, "logit_bias", "0 to 499"),
        ({"sampling": Sampling(logit_bias={1: float("inf")})}, "logit_bias", "100"),
        ({"sampling": Sampling(temperature=float("nan"))}, "temperature", "nan"),
        ({"sampling": Sampling(seed=2**63)}, "seed", "between"),
        ({"sampling": Sampling(repetition_penalty=0)}, "repetition_penalty", "between"),
    ],
)
def test_a_bad_request_is_refused_and_disturbs_no_other(start, fields, param, says):
    engine = start(kv_tokens=256)
    running = engine.submit(GOOD)
    engine.turn()
    with pytest.raises(InvalidRequest, match=says) as refusal:
        engine.run(replace(GOOD, **fields))
    assert refusal.value.param == param
    assert engine.finish(running) == [engine.run(GOOD)]


def test_a_request_may_fill_the_whole_pool(start):
    assert len(start(kv_tokens=64).run(request_of(prompt_of(30), 34)).token_ids) == 34


def test_a_small_pool_lowers_the_context_and_says_so(start, caplog):
    assert start(kv_tokens=100).engine.info.context == 112
    assert "lowers the context from 4096" in caplog.text
    with pytest.raises(SetupError, match="4096 positions"):
        start(context=5000)


def test_engines_share_the_memory_for_their_default_pools(start):
    assert start(kv_tokens=None).engine.info.kv_tokens == 65536
    with pytest.raises(SetupError, match="no memory"):
        start(kv_tokens=None, memory_shares=10**12)


@pytest.mark.parametrize("model", [tiny_llama, lambda: SMOLLM])
def test_token_ids_agree_with_the_tokenizer(model):
    tokenizer = Tokenizer.load(model())
    assert max(token_ids(tokenizer.files["tokenizer.json"]).values()) + 1 == tokenizer.vocab_size


def test_the_queue_is_bounded_over_all_front_ends(start):
    engine = start(max_running=2, max_waiting=1)
    admitted = engine.submit(GOOD, GOOD, peer=b"one")
    admitted += engine.submit(GOOD, replace(GOOD, choice=1), peer=b"two")
    assert isinstance(engine.submit(GOOD)[0].error, Overloaded)
    admitted += engine.submit(replace(GOOD, output=[5]))  # a stream that another engine began
    engine.turn()
    assert (engine.status.running, engine.status.waiting) == (2, 3)
    assert [answer.finish for answer in engine.finish(admitted)] == ["length"] * 5


def test_a_repeated_id_is_refused(start):
    engine = start()
    for _ in range(2):
        engine.tell(Generate(GOOD))
    with pytest.raises(Conflict):
        engine.reply(GOOD.id)
    assert engine.status.waiting == 1


def test_stop_tokens_end_a_reply_and_are_included(start):
    engine = start()
    eager = replace(GOOD, sampling=Sampling(logit_bias={EOS_ID: 100.0}), max_tokens=3)
    ignored, obeyed = engine.run(eager), engine.run(replace(eager, ignore_eos=False))
    assert (ignored.token_ids, ignored.finish) == ([EOS_ID] * 3, "length")
    assert (obeyed.token_ids, obeyed.finish) == ([EOS_ID], "stop")
    whole = engine.run(GOOD).token_ids
    cut = engine.run(replace(GOOD, stop_token_ids=[whole[6]]))
    assert (cut.token_ids, cut.finish) == (whole[: whole.index(whole[6]) + 1], "stop")


def test_padded_ids_are_never_sampled_or_listed(start):
    answer = start().run(request_of([5], 400, sampling=Sampling(temperature=100), logprobs=20))
    assert max(*answer.token_ids, *(token for each in answer.logprobs for token, _ in each.top)) < TOKENS


@pytest.mark.parametrize("length", [1, 2, 17])
def test_max_tokens_zero_only_scores(start, length):
    engine = start()
    answer = engine.run(request_of(prompt_of(length), 0, prompt_logprobs=True, logprobs=None))
    assert (answer.token_ids, answer.finish, len(answer.prompt_logprobs)) == ([], "length", length - 1)
    assert engine.run(request_of(prompt_of(length), 0)).prompt_logprobs is None


def test_cancelling_frees_pages_at_once_and_keeps_the_prefix(start):
    engine = start(max_running=1)
    running, waiting = engine.submit(LONG, LONG)
    engine.until(lambda: len(running.token_ids) == 7)
    for answer in (waiting, running, running):
        engine.tell(Cancel(engine.id_of(answer)))
    assert (running.finish, waiting.finish, engine.status.pages_in_use) == ("cancelled", "cancelled", 0)
    assert engine.run(request_of(LONG.prompt + running.token_ids)).starts[0].cached_tokens == 26


def test_a_lost_front_end_takes_only_its_own_requests(start):
    engine = start()
    engine.submit(LONG, peer=b"gone")
    stays = engine.submit(GOOD)
    engine.turn()
    engine.control.forget(b"gone")
    assert engine.status.running == 1
    assert engine.finish(stays)[0].finish == "length"


def test_a_long_prompt_takes_no_step_from_a_running_stream(start):
    engine = start(step_tokens=32)
    (stream,) = engine.submit(LONG)
    engine.turn()
    (newcomer,) = engine.submit(request_of(prompt_of(320, 1), 1))
    for _ in range(10):
        before = len(stream.token_ids), engine.status.computed_tokens
        engine.turn()
        assert (len(stream.token_ids), engine.status.computed_tokens) == (before[0] + 1, before[1] + 33)
    assert newcomer.finish == "length"


def test_forced_tokens_take_no_step_of_their_own(start):
    engine, pattern = start(), "Once upon a time there was a little (model|fox) that counted from 1 to [0-9]"
    request = request_of(prompt_of(5), 100, guide=GuideSource("regex", pattern))
    answer = engine.run(request)
    assert re.fullmatch(pattern, Tokenizer.load(tiny_llama()).decode(answer.token_ids))
    assert (answer.token_ids[-1], answer.finish) == (EOS_ID, "stop")
    assert engine.status.steps < len(answer.token_ids) / 2
    scored = engine.run(request_of(request.prompt + answer.token_ids, 0, prompt_logprobs=True))
    assert scored.prompt_logprobs[4:] == answer.logprobs
    for limit in range(len(answer.token_ids)):
        cut = engine.run(replace(request, max_tokens=limit))
        assert (cut.token_ids, cut.logprobs, cut.finish) == (
            answer.token_ids[:limit],
            answer.logprobs[:limit],
            "length",
        )


@pytest.mark.parametrize("max_jump", [0, 3])
def test_jumping_ahead_equals_stepping(start, monkeypatch, max_jump):
    request = request_of(prompt_of(5), 60, guide=GuideSource("regex", "(The capital of France is [a-z]{2}, ){2}yes"))
    jumping, stepping = start(), start()
    expected = jumping.run(request)
    monkeypatch.setattr(generation, "MAX_JUMP", max_jump)
    assert stepping.run(request) == expected
    assert stepping.status.steps > jumping.status.steps
    assert max_jump or stepping.status.steps == len(expected.token_ids)


def test_a_bad_guide_fails_before_any_event(start):
    engine = start()
    broken = replace(GOOD, guide=GuideSource("regex", "(ab"))
    astray = replace(GOOD, guide=GuideSource("choice", json.dumps(["yes"])), output=[40])
    for answer in engine.finish(engine.submit(broken, astray)):
        assert isinstance(answer.error, InvalidRequest)
        assert not answer.starts
    assert engine.status.steps == 0


def test_masks_that_are_put_off_change_no_answer(start, monkeypatch):
    requests = [replace(GOOD, guide=GuideSource("regex", "[ax]{4} and then [0-9]{5}"), choice=n) for n in range(5)]
    plain, engine = start(), start()
    expected = plain.finish(plain.submit(*requests))
    monkeypatch.setattr(budget, "SECONDS_PER_STEP", 1e-9)  # one mask a step
    assert engine.finish(engine.submit(*requests)) == expected
    assert engine.status.steps > 2 * plain.status.steps


def test_a_guide_that_gives_up_in_mid_reply_fails_only_its_request(start, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS_PER_MASK", -0.3)  # as if each took that long
    engine = start()
    (guided,) = engine.submit(replace(GOOD, guide=GuideSource("regex", "[ax]{30}")))
    engine.until(lambda: guided.token_ids or guided.ended)
    (neighbour,) = engine.finish(engine.submit(GOOD))
    assert guided.token_ids and guided.finish is None and "the guide cannot go on" in guided.error.message
    assert neighbour == start().run(GOOD) and engine.status.pages_in_use == 0


def test_a_request_can_be_cancelled_while_its_guide_compiles(start):
    engine = start()
    guided, plain = engine.submit(replace(GOOD, guide=GuideSource("regex", "a+")), GOOD)
    engine.tell(Cancel(engine.id_of(guided)))
    engine.finish([plain])
    assert (guided.finish, guided.token_ids, plain.finish) == ("cancelled", [], "length")


def test_logits_that_are_not_finite_fail_only_their_request(start, tmp_path):
    arrays = tiny_llama_arrays()
    arrays["model.embed_tokens.weight"][0] = np.nan
    save_file(arrays, write_tiny_llama(tmp_path) + "/model.safetensors")
    engine, healthy = start(model=str(tmp_path), kv_tokens=96), replace(GOOD, sampling=Sampling(logit_bias={0: -100.0}))
    poisoned, neighbour = engine.finish(engine.submit(request_of([0] * 40), healthy))
    assert "NaN" in poisoned.error.message
    assert neighbour == start().run(healthy)
    reusing = replace(healthy, prompt=prompt_of(70, 1))
    assert engine.run(reusing) == start().run(reusing)


def test_draining_ends_requests_and_refuses_new_ones_until_resumed(start):
    engine = start(max_running=1)
    answers = engine.submit(LONG, LONG)
    engine.turn()
    engine.ask(Drain)
    assert all(isinstance(answer.error, Draining) for answer in answers + engine.submit(GOOD))
    assert (engine.status.state, engine.status.pages_in_use) == ("draining", 0)
    engine.ask(Resume)
    assert engine.run(GOOD).finish == "length"


def test_a_pause_lets_running_requests_finish_even_preempted_ones(start):
    engine = start(kv_tokens=80)
    running = engine.submit(request_of(prompt_of(9), 60), request_of(prompt_of(9, 1), 60))
    engine.until(lambda: engine.status.preemptions)
    pause = engine.begin(Pause)
    (late,) = engine.submit(GOOD)
    engine.reply(pause)
    assert [answer.finish for answer in running] == ["length"] * 2
    assert not engine.turn()
    assert (engine.status.state, late.starts) == ("paused", [])
    engine.ask(Resume)
    assert engine.finish([late])[0].finish == "length"


def test_a_pause_can_hold_running_requests(start):
    engine = start()
    held = engine.submit(GOOD)
    engine.turn()
    pause = engine.begin(Pause)
    engine.ask(Resume)
    with pytest.raises(Conflict, match="resumed before"):
        engine.reply(pause)
    engine.ask(Pause, False)
    assert not engine.turn()
    assert engine.status.running == 1
    engine.ask(Resume)
    assert engine.finish(held) == [start().run(GOOD)]
