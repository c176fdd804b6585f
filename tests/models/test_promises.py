"""The engine's equality tests, over a small model with each kind of layer that the newer families brought."""

from pathlib import Path

import pytest

from baton.request.commands import StageWeights, UpdateWeights
from tests.engine.conftest import start  # noqa: F401
from tests.engine.harness import prompt_of, request_of
from tests.engine.test_layer_kinds import (  # noqa: F401
    alone,
    test_a_hand_off_and_a_drain_bring_the_state,
    test_a_repeat_a_next_turn_and_a_shared_system_prompt_are_prefix_hits,
    test_batches_chunks_and_few_states,
    test_drafts_are_taken_back,
    test_preemption,
)
from tests.models.invented import write_invented
from tests.models.tiny import servable


@pytest.fixture(scope="module", params=["qwen3_5_moe", "gemma4", "gpt_oss", "lfm2_moe"])
def model(request, tmp_path_factory):
    return str(write_invented(tmp_path_factory.mktemp("model") / request.param, servable(request.param)))


@pytest.mark.parametrize("settings", [{"backend": "torch"}, {"quantize": "int4", "threads": 3}], ids=str)
def test_a_batch_on_another_backend_or_with_quantized_weights(start, model, settings):  # noqa: F811
    requests = [request_of(prompt_of(length, length), 5) for length in (1, 9, 33)]
    each_alone, engine = (
        map(start(model=model, **settings).run, requests),
        start(model=model, step_tokens=7, **settings),
    )
    assert engine.finish(engine.submit(*requests)) == list(each_alone)


def test_a_weight_update_leaves_no_old_state(start, model, tmp_path):  # noqa: F811
    newer = str(write_invented(tmp_path / "newer", servable(Path(model).name), seed=1))
    engine, request = start(model=model), request_of(prompt_of(70))
    old = engine.run(request)
    engine.ask(StageWeights, newer)
    engine.ask(UpdateWeights, 1)
    assert engine.run(request) == start(model=newer).run(request) != old
