"""The engine's features that reach into a backend, on this one."""

import pytest
from msgspec.structs import replace

from baton.request.commands import PrepRecv, RemoteSend, StageWeights, UpdateWeights
from tests.backends.torch.device import DEVICE
from tests.engine.harness import Driven, prompt_of, request_of
from tests.engine.test_speculation import MORE
from tests.support.models import tiny_llama

REQUEST = request_of(prompt_of(41), 8)


@pytest.fixture
def start(tmp_path):
    fleet = []
    yield lambda **settings: Driven(tmp_path, fleet, backend="torch", device=DEVICE, **settings)
    for engine in list(fleet):
        engine.stop()


def test_a_request_split_over_two_engines_equals_a_whole_one(start):
    prefill, decode = start(), start()
    prefill.ask(RemoteSend, REQUEST.prompt[:-1], 0, decode.ask(PrepRecv, "lease", REQUEST.prompt[:-1]).lease)
    assert decode.run(REQUEST, "lease") == start().run(REQUEST)
    assert decode.status.computed_tokens == REQUEST.max_tokens


def test_updated_weights_answer_as_freshly_loaded_ones(start):
    engine = start()
    before = engine.run(REQUEST)
    engine.ask(StageWeights, tiny_llama(1))
    engine.ask(UpdateWeights, 1)
    assert engine.run(REQUEST) == start(model=tiny_llama(1)).run(REQUEST) != before


def test_planning_ahead_equals_waiting_for_each_step(start):
    requests = [replace(request, max_tokens=min(request.max_tokens, 14)) for request in MORE]
    ahead, waiting = start(step_tokens=40), start()
    waiting.engine._runner.executor.queues = False
    answers = ahead.submit(*requests)
    ahead.until(lambda: ahead.engine.scheduler.latest.ahead)
    assert ahead.finish(answers) == waiting.finish(waiting.submit(*requests))
