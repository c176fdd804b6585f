"""New weights, from a folder or from a trainer's tensors."""

import gc
import json
import random
import shutil
import weakref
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
from baton.request.revisions import WEIGHTS, UpdateLost
from tests.engine.harness import prompt_of, request_of
from tests.support.models import tiny_llama, tiny_llama_arrays, write_tiny_llama
from tests.support.patches import sparse_patch, trained

NORM = "model.norm.weight"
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
    assert (restarted.engine.info, restarted.run(REQUEST)) == (replace(info, revisions={}), new)
    assert restarted.status.revisions == info.revisions
    assert len(list(restarted.folder.glob("trained.weights/copy-*"))) == 1


def test_running_requests_finish_first_and_waiting_ones_get_the_new_weights(start, old, new):
    engine = start()
    engine.ask(StageWeights, tiny_llama(1))
    running = engine.submit(REQUEST)
    engine.turn()
    update = engine.begin(UpdateWeights, 1)
    late = engine.submit(REQUEST)
    engine.ask(DiscardWeights)  # too late: the update is decided
    assert engine.status.revisions[WEIGHTS].version == 1 != engine.status.weight_version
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


def test_a_patch_changes_only_what_it_names_and_outlives_a_restart(start):
    patched, whole = start(name="patched"), start()
    arrays = tiny_llama_arrays(0)
    for version, source in enumerate((None, tiny_llama(1), None), 1):
        if source:
            patched.ask(StageWeights, source)
            patched.ask(UpdateWeights, 10)
            arrays = tiny_llama_arrays(1)
        new = trained(arrays, version)
        tensors, metadata = sparse_patch(arrays, {name: new[name] for name in new if "mlp" in name})
        arrays = {name: new[name] if "mlp" in name else arrays[name] for name in new}
        arrays[NORM] = tensors[NORM] = arrays[NORM].astype(np.float32) + np.float32(version / 1000)
        for engine, data in ((patched, save(tensors, metadata)), (whole, save(arrays))):
            upload(engine, data)
            engine.ask(StageWeights)
            engine.ask(UpdateWeights, version)
        assert patched.engine.info.fingerprint == whole.engine.info.fingerprint
        arrays[NORM] = arrays[NORM].astype(new["model.embed_tokens.weight"].dtype)
    patched.stop()
    assert start(name="patched").run(REQUEST) == whole.run(REQUEST)


@pytest.mark.parametrize(
    ("tensors", "metadata", "status", "says"),
    [
        ({}, {"baton_update": "2"}, 400, "format"),
        ({}, {"base_version": "3"}, 409, "version 3"),
        ({}, {f"hash:{NORM}": "0" * 32}, 409, "another hash"),
        ({}, {"hash:model.other": "0"}, 400, "model.other"),
        ({"model.other": np.zeros(1, np.float32)}, {}, 400, "model.other"),
        ({NORM: np.zeros(3, np.float32)}, {}, 400, "shape"),
        ({f"{NORM}:values": None}, {}, 400, "needs"),
        ({f"{NORM}:values": np.zeros(2, np.float32)}, {}, 409, "F32"),
        ({f"{NORM}:indices": np.array([0, 128])}, {}, 400, "below 128"),
        ({f"{NORM}:indices": np.array([-1, 5])}, {}, 400, "from 0"),
        ({f"{NORM}:indices": np.array([5, 5], np.uint32)}, {}, 400, "ascend"),
        ({f"{NORM}:indices": np.array([1.0, 2.0], np.float32)}, {}, 400, "U32"),
    ],
)
def test_a_wrong_patch_is_refused_by_its_cause(start, tensors, metadata, status, says):
    engine, (good, good_metadata) = start(name="trained"), small_patch()
    changed = tensors if NORM in tensors else good | tensors
    upload(
        engine, save({name: array for name, array in changed.items() if array is not None}, good_metadata | metadata)
    )
    with pytest.raises(BatonError, match=says) as refusal:
        engine.ask(StageWeights)
    assert refusal.value.status == status
    assert not list(engine.folder.glob("trained.weights/*"))


def small_patch():
    old = {NORM: tiny_llama_arrays(0)[NORM]}
    new = {NORM: old[NORM].copy()}
    new[NORM][[3, 9]] = 2
    return sparse_patch(old, new)


def test_a_damaged_patch_is_refused_clearly_or_has_the_right_result(start):
    engine, intact, rng, results = start(), save(*small_patch()), random.Random(0), set()
    for _ in range(150):
        at = rng.randrange(len(intact))
        upload(engine, intact[:at] + bytes([rng.choice([*b'0129:,"', rng.randrange(256)])]) + intact[at + 1 :])
        try:
            engine.ask(StageWeights)
            results.add(engine.engine.store._staging.loading.result().checkpoint.content_hash)
        except BatonError as error:
            assert error.status in (400, 409), error
    assert len(results) <= 1


def test_an_older_update_cannot_follow_a_newer_one_or_take_its_weights(start):
    engine = start()
    engine.ask(StageWeights, tiny_llama(1), "first")
    engine.ask(StageWeights, tiny_llama(2), "second")
    with pytest.raises(UpdateLost):
        engine.ask(UpdateWeights, 1, True, "first", 100)
    engine.ask(UpdateWeights, 2, True, "second", 200)
    engine.ask(StageWeights, tiny_llama(1), "first")
    with pytest.raises(UpdateLost, match="later update"):
        engine.ask(UpdateWeights, 1, True, "first", 100)
    assert engine.status.weight_version == 2


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(save(tiny_llama_arrays(2)))])
def test_an_engine_whose_copy_was_damaged_starts_and_says_what_it_lacks(start, damage):
    engine = start(name="trained")
    engine.ask(StageWeights, tiny_llama(1))
    engine.ask(UpdateWeights, 7)
    engine.stop()
    damage(next(engine.folder.glob("trained.weights/*/model.safetensors")))
    status = start(name="trained").status
    assert (status.weight_version, status.newest.version) == (0, 7)


def test_an_upload_cannot_leave_its_folder(start):
    with pytest.raises(BatonError, match="within a folder"):
        start().ask(UploadWeights, 0, b"x", "", "../current.json")


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_old_weights_go_without_the_cycle_collector(start, backend):
    """An engine's process freezes all that it has made by the time that it serves."""
    engine = start(backend=backend)
    engine.run(REQUEST)
    old = [weakref.ref(each) for each in (engine.engine.weights.network, *engine.engine.weights.network.program)]
    gc.freeze()
    try:
        engine.ask(StageWeights, tiny_llama(1))
        engine.ask(UpdateWeights, 1)
        assert [each() for each in old if each()] == []
    finally:
        gc.unfreeze()
