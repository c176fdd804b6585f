import json
import os
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from baton.checkpoints import hashes, open_checkpoint, read_text_files
from baton.checkpoints.gguf.blocks import to_floats
from baton.request.errors import SetupError
from tests.support.logits import backend_on_cpu, baton_logits, divergence, random_tokens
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


def test_a_stored_head_is_used_although_the_config_ties_it(tmp_path):
    tied = open_checkpoint(write_tiny_llama(tmp_path, tie_word_embeddings=True))
    save_file(tiny_llama_arrays(), tmp_path / "model.safetensors")
    for checkpoint in (open_checkpoint(str(tmp_path)), tied.with_arrays(tiny_llama_arrays())):
        assert checkpoint.content_hash == open_checkpoint(tiny_llama()).content_hash


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: f"_orig_mod.module.{name}",
        lambda name: (
            "_fsdp_wrapped_module." + name.replace(".mlp", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp")
        ),
        lambda name: "base_model.model." + name.replace("_proj.", "_proj.base_layer."),
        lambda name: name.replace("lm_head.", "lm_head.modules_to_save.default."),
        lambda name: name.removeprefix("model."),
        lambda name: name.replace("model.", "model.language_model."),
        lambda name: f"language_model.{name}",
    ],
)
def test_what_wrappers_add_to_names_is_understood(folder, wrap):
    original, arrays = open_checkpoint(tiny_llama()), {wrap(name): array for name, array in tiny_llama_arrays().items()}
    save_file(arrays, folder / "model.safetensors")
    others = [
        original.with_arrays(arrays),
        original.with_file(folder / "model.safetensors"),
        open_checkpoint(str(folder)),
    ]
    assert {other.content_hash for other in others} == {original.content_hash}


@pytest.mark.parametrize(
    ("extra", "message"),
    [("model.layers.0.mlp.up_proj.lora_A.default.weight", "merge the adapter"), (f"module.{HEAD}", "two tensors for")],
)
def test_names_that_leave_the_weights_in_doubt_are_refused(extra, message):
    with pytest.raises(SetupError, match=message):
        open_checkpoint(tiny_llama()).with_arrays(tiny_llama_arrays() | {extra: np.ones(2, np.float32)})


def test_a_multimodal_folder_gives_its_text_model(tmp_path):
    import torch
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    text = sizes | {"model_type": "llama", "vocab_size": 256, "initializer_range": 0.2}
    model, tokens = LlavaForConditionalGeneration(LlavaConfig(vision_config=vision, text_config=text)), random_tokens(9)
    model.save_pretrained(tmp_path)
    before = open_checkpoint(str(tmp_path)).content_hash
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].numpy()
        next(model.model.vision_tower.parameters()).add_(1)
    assert divergence(expected, baton_logits(tmp_path, tokens, backend_on_cpu("cpu"))) < 1e-4
    model.save_pretrained(tmp_path)
    assert open_checkpoint(str(tmp_path)).content_hash == before


def test_an_encoder_has_plain_names_and_its_modules(folder):
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    (folder / "modules.json").write_text('[{"path": "1_Pooling"}]')
    stored = {"bert.embeddings.LayerNorm.gamma": np.ones(4, np.float32), "bert.embeddings.position_ids": np.arange(4)}
    save_file(stored | {"classifier.bias": np.ones(1, np.float32)}, folder / "model.safetensors")
    checkpoint = open_checkpoint(str(folder))
    assert checkpoint.tensors.keys() == {"embeddings.LayerNorm.weight", "classifier.bias"}
    assert checkpoint.modules["modules.json"] == [{"path": "1_Pooling"}]
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": false}')
    assert open_checkpoint(str(folder)).content_hash != checkpoint.content_hash


def test_stacked_experts_in_floats_and_in_mxfp4(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    chance = np.random.default_rng(0)
    values, scales = (
        chance.integers(256, size=(3, 5, 2, 16), dtype=np.uint8),
        chance.integers(120, 130, (3, 5, 2), np.uint8),
    )
    floats = convert_moe_packed_tensors(torch.tensor(values), torch.tensor(scales), dtype=torch.float32).numpy()
    write_tiny_llama(tmp_path, quantization_config={"quant_method": "mxfp4"})
    save_file({"up_blocks": values, "up_scales": scales, "down": floats}, tmp_path / "model.safetensors")
    packed, plain = (open_checkpoint(str(tmp_path)).experts(name, 3, 5, 64, transposed=True) for name in ("up", "down"))
    assert np.array_equal([to_floats(expert) for expert in packed], floats.swapaxes(1, 2))
    assert np.array_equal(plain, floats.swapaxes(1, 2))


def test_a_hash_is_remembered_until_the_file_changes(folder, tmp_path, monkeypatch):
    def hash_and_reads():
        checkpoint, reads = open_checkpoint(str(folder)), []
        stored = checkpoint.tensors[HEAD]
        checkpoint.tensors[HEAD] = replace(stored, raw=lambda: reads.append(1) or stored.raw())
        return checkpoint.content_hash, len(reads)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hashes, "_WORTH_REMEMBERING", 0)
    first, _ = hash_and_reads()
    while (found := hash_and_reads())[1]:  # a file that has only just changed is not remembered
        pass
    assert found[0] == first

    (entry,) = (tmp_path / "cache/baton/hashes").iterdir()
    entry.write_text(entry.read_text().replace(first, first[::-1]))
    assert hash_and_reads() == (first, 1)

    path = folder / "model.safetensors"
    state, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(state.st_atime_ns, state.st_mtime_ns))  # as `cp -p` or rsync would
    assert hash_and_reads()[0] != first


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
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 2], "top_p": 0.5, "min_p": NaN}')
    files = read_text_files(str(folder))
    assert json.loads(files["tokenizer_config.json"]) == {"eos_token": "<|endoftext|>"}
    assert json.loads(files["generation_config.json"]) == {"eos_token_id": [0, 2, 7], "top_p": 0.5, "min_p": None}
    assert (files["chat_template.jinja"], files["tool_use.jinja"]) == ("plain", "tools")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    assert read_text_files(str(folder))["chat_template.jinja"] == CHAT_TEMPLATE
