import json
import weakref
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from baton.checkpoints import open_checkpoint, read_text_files
from baton.request.errors import SetupError
from tests.support.models import CHAT_TEMPLATE, tiny_llama, tiny_llama_arrays, write_shards, write_tiny_llama

HEAD = "lm_head.weight"


@pytest.fixture
def folder(tmp_path):
    return Path(write_tiny_llama(tmp_path / "model"))


def test_equal_weights_have_one_hash_however_they_arrive(folder):
    original = open_checkpoint(tiny_llama())
    write_shards(folder, tiny_llama_arrays())
    in_another_order = {name: np.asfortranarray(array) for name, array in reversed(tiny_llama_arrays().items())}
    others = [
        open_checkpoint(str(folder)),
        original.with_arrays(in_another_order),
        original.with_file(f"{tiny_llama()}/model.safetensors"),
    ]
    for other in others:
        assert other.content_hash == original.content_hash
        assert np.array_equal(other.weight(HEAD, 512, 128), tiny_llama_arrays()[HEAD])


def test_one_bit_or_one_setting_changes_the_hash(tmp_path):
    original, arrays = open_checkpoint(tiny_llama()), tiny_llama_arrays()
    arrays[HEAD].view(np.uint16)[301, 77] ^= 1
    assert original.with_arrays(arrays).content_hash != original.content_hash
    assert open_checkpoint(write_tiny_llama(tmp_path, rope_theta=5e5)).content_hash != original.content_hash


def test_a_state_dict_may_repeat_tied_embeddings(tmp_path):
    tied = open_checkpoint(write_tiny_llama(tmp_path, tie_word_embeddings=True))
    arrays = tiny_llama_arrays(tie_word_embeddings=True)
    assert tied.with_arrays(arrays | {HEAD: arrays["model.embed_tokens.weight"]}).content_hash == tied.content_hash


def test_dropping_a_tensor_unmaps_it():
    checkpoint = open_checkpoint(tiny_llama())
    weight = base = checkpoint.weight(HEAD, 512, 128)
    while isinstance(base, np.ndarray):
        base = base.base
    mapping = weakref.ref(base.obj)
    del weight, base
    assert mapping() is None


def test_unused_tensors_of_other_types_do_no_harm(folder):
    save_file(tiny_llama_arrays() | {"mask": np.ones(3, bool), "none": np.ones(0)}, folder / "model.safetensors")
    checkpoint = open_checkpoint(str(folder))
    assert checkpoint.content_hash != open_checkpoint(tiny_llama()).content_hash
    with pytest.raises(SetupError, match="mask is BOOL"):
        checkpoint.weight("mask", 3)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_truncated_weights(folder, keep):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(SetupError, match=r"model\.safetensors is truncated or corrupt"):
        open_checkpoint(str(folder))


def test_missing_shard(folder):
    write_shards(folder, tiny_llama_arrays())
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(SetupError, match=r"part-1\.safetensors"):
        open_checkpoint(str(folder))


def test_an_index_cannot_point_outside_its_folder(folder):
    write_shards(folder, tiny_llama_arrays())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {HEAD: "../other.safetensors"}}))
    with pytest.raises(SetupError, match="outside its folder"):
        open_checkpoint(str(folder))


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json"])
@pytest.mark.parametrize("content", [None, b"", b'{"a": ', b"[1]", b"\xff\xfe{"])
def test_missing_or_damaged_json(folder, file, content):
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_bytes(content)
    with pytest.raises(SetupError, match=file):
        _ = open_checkpoint(str(folder)).text_files


@pytest.mark.parametrize("name", ["", "./nowhere", "/no/such/folder", "missing.gguf", "a/b:weights.bin", __file__])
def test_names_that_are_no_model(name):
    with pytest.raises(SetupError, match=name or "''"):
        open_checkpoint(name)


def test_text_files_have_one_spelling(folder):
    settings = {
        "eos_token": {"content": "<|endoftext|>", "special": True},
        "bos_token": None,
        "chat_template": [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 2], "top_p": 0.5}')
    files = read_text_files(str(folder))
    assert json.loads(files["tokenizer_config.json"]) == {"eos_token": "<|endoftext|>"}
    assert json.loads(files["generation_config.json"]) == {"eos_token_id": [0, 2, 7], "top_p": 0.5}
    assert (files["chat_template.jinja"], files["tool_use.jinja"]) == ("plain", "tools")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    assert read_text_files(str(folder))["chat_template.jinja"] == CHAT_TEMPLATE
