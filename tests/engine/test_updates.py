"""New weights, from a folder or from a trainer's tensors."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import save

from baton.request.commands import (
    DiscardWeights,
    Pause,
    PrepRecv,
    RemoteSend,
    Resume,
    StageWeights,
    UpdateWeights,
    UploadWeights,
)
from baton.request.errors import BatonError, Conflict, NotFound
from tests.engine.harness import prompt_of, request_of
from tests.support.models import tiny_llama, tiny_llama_arrays, write_tiny_llama

REQUEST = request_of(prompt_of(40))


@pytest.fixture
def old(start):
    return start().run(REQUEST)


@pytest.fixture
def new(start):
    return start(model=tiny_llama(1)).run(REQUEST)


def upload(engine, data: bytes) -> None:
    for offset in range(0, len(data), 300_000):
        engine.ask(UploadWeights, offset, data[offset : offset + 300_000])


@pytest.mark.parametrize("source", ["folder", "tensors"])
def test_an_update_serves_the_new_weights_and_survives_a_restart(start, tmp_path, source, old, new):
    engine = start(name="trained")
    before = engine.engine.info.fingerprint
    for version, seed in ((1, 2), (7, 1)):
        if source == "folder":
            engine.ask(StageWeights, write_tiny_llama(tmp_path / "out", seed))
            shutil.rmtree(tmp_path / "out")
        else:
            upload(engine, save(tiny_llama_arrays(seed)))
            engine.ask(StageWeights)
        assert (engine.run(REQUEST) == old) == (version == 1), "staged weights must not serve yet"
        info = engine.ask(UpdateWeights, version).info
    answer = engine.run(REQUEST)
    assert answer == new != old
    assert (answer.starts[0].fingerprint, answer.starts[0].weight_version) == (info.fingerprint, 7)
    assert info.fingerprint != before
    assert answer.starts[0].cached_tokens == 0
    engine.stop()
    restarted = start(name="trained")
    assert (restarted.engine.info, restarted.run(REQUEST)) == (info, new)
    assert len(list(restarted.folder.glob("trained.weights/weights-*"))) == 1


def test_running_requests_finish_first_and_waiting_ones_get_the_new_weights(start, old, new):
    engine = start()
    engine.ask(StageWeights, tiny_llama(1))
    running = engine.submit(REQUEST)
    engine.turn()
    update = engine.begin(UpdateWeights, 1)
    late = engine.submit(REQUEST)
    with pytest.raises(Conflict):
        engine.ask(DiscardWeights)
    engine.reply(update)
    assert engine.finish(running + late) == [old, new]


def test_running_requests_can_go_on_under_the_new_weights(start, old):
    engine = start()
    engine.ask(StageWeights, tiny_llama(1))
    (answer,) = engine.submit(REQUEST)
    engine.until(lambda: len(answer.token_ids) == 5)
    engine.ask(UpdateWeights, 1, False)
    engine.finish([answer])
    rest = start(model=tiny_llama(1)).run(replace(REQUEST, output=old.token_ids[:5]))
    assert answer.logprobs == old.logprobs[:5] + rest.logprobs
    assert [started.weight_version for started in answer.starts] == [0, 1]


def test_a_paused_engine_stays_paused(start, new):
    engine = start()
    engine.ask(Pause)
    waiting = engine.submit(REQUEST)
    engine.ask(StageWeights, tiny_llama(1))
    engine.ask(UpdateWeights, 1)
    assert not engine.turn()
    engine.ask(Resume)
    assert engine.finish(waiting) == [new]


def test_old_kv_cannot_reach_new_weights(start):
    prefill, decode = start(), start()
    lease = decode.ask(PrepRecv, "lease", REQUEST.prompt).lease
    decode.ask(StageWeights, tiny_llama(1))
    decode.ask(UpdateWeights, 1)
    with pytest.raises(NotFound):
        prefill.ask(RemoteSend, REQUEST.prompt, 0, lease)


def other_tokens(folder: Path) -> None:
    path = Path(write_tiny_llama(folder)) / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text())).replace("<|im_end|>", "<|end|>"))


def without(name: str) -> bytes:
    return save({key: array for key, array in tiny_llama_arrays(1).items() if key != name})


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda folder: None, "no config.json"),
        (lambda folder: write_tiny_llama(folder, num_hidden_layers=3), "count of layers is 3"),
        (lambda folder: write_tiny_llama(folder, intermediate_size=128), "intermediate_size is 128"),
        (lambda folder: write_tiny_llama(folder, vocab_size=640), "vocab_size is 640"),
        (lambda folder: (Path(write_tiny_llama(folder)) / "model.safetensors").unlink(), "model.safetensors"),
        (other_tokens, "other tokens"),
        (lambda _: without("model.norm.weight"), "^the upload lacks the tensor model.norm.weight"),
        (lambda _: save(tiny_llama_arrays(1, hidden_size=64)), "shape"),
        (lambda _: save(tiny_llama_arrays(1, num_hidden_layers=3)), "model.layers.2"),
        (lambda _: save(tiny_llama_arrays(1))[:-5], "safetensors"),
        (lambda _: save(tiny_llama_arrays(1) | {"model.norm.weight": np.full(128, np.nan, np.float32)}), "NaN"),
    ],
)
def test_a_failed_update_leaves_the_old_weights_serving(start, tmp_path, old, make, says):
    engine = start(name="trained")
    info = engine.engine.info
    if uploaded := isinstance(made := make(tmp_path), bytes):
        upload(engine, made)
    with pytest.raises(BatonError, match=says) as refusal:
        engine.ask(StageWeights, None if uploaded else str(tmp_path))
    assert refusal.value.status == 400
    with pytest.raises(Conflict, match="no weights are staged"):
        engine.ask(UpdateWeights, 1)
    assert (engine.engine.info, engine.run(REQUEST)) == (info, old)
    assert not list(engine.folder.glob("trained.weights/*"))


def test_discarded_weights_and_uploads_with_a_gap_are_not_used(start):
    engine = start()
    engine.ask(StageWeights, tiny_llama(1))
    engine.ask(UploadWeights, 0, b"abc")
    with pytest.raises(Conflict, match="3 bytes"):
        engine.ask(UploadWeights, 4, b"d")
    engine.ask(DiscardWeights)
    with pytest.raises(Conflict):
        engine.ask(UpdateWeights, 1)
    with pytest.raises(BatonError, match="no weights were uploaded"):
        engine.ask(StageWeights)
