"""Downloads, against a stand-in for the hub on loopback."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors.numpy import save

from baton.checkpoints import locate_adapter, open_checkpoint, read_text_files
from baton.checkpoints.locate import locate
from baton.request.errors import SetupError
from tests.checkpoints.gguf_files import write_gguf
from tests.checkpoints.hub import files_of
from tests.support.models import TINY_CONFIG, tiny_llama, tiny_llama_arrays, write_shards, write_tiny_llama

Q4, Q8 = "Tiny-Q4_K_M.gguf", "tiny.q8_0.gguf"


@cache
def gguf_files(name, kind=Type.F32, tensors_a_part=0):
    with TemporaryDirectory() as folder:
        write_gguf(Path(tiny_llama()), Path(folder, name), kind, tensors_a_part=tensors_a_part)
        return files_of(folder)


def quantized_files():
    return gguf_files(Q4, Type.Q4_0) | gguf_files(Q8, Type.Q8_0) | {"mmproj-Tiny-Q4_K_M.gguf": b"an image encoder"}


def with_json(files, name, **changes):
    return files | {name: json.dumps(json.loads(files[name]) | changes).encode()}


def test_a_model_is_downloaded_once_and_then_opens_without_the_hub(hub, tmp_path):
    folder = Path(write_tiny_llama(tmp_path / "repo"))
    write_shards(folder, tiny_llama_arrays())
    hub.publish("org/tiny", files_of(folder) | quantized_files() | {"pytorch_model.bin": b"not wanted"})
    models = ("org/tiny", f"org/tiny:{Q8}", "org/tiny:q4_k_m")
    hashes = [open_checkpoint(model).content_hash for model in models]
    assert hashes[0] == open_checkpoint(tiny_llama()).content_hash and len(set(hashes)) == 3
    assert "pytorch_model.bin" not in hub.sent

    hub.asked.clear()
    assert [open_checkpoint(model).content_hash for model in models] == hashes
    assert hub.asked == []


@pytest.mark.parametrize("config", [{}, {"config.json": b'{"model_type": "llama"}'}])
def test_the_ways_to_name_a_gguf_file(hub, config):
    hub.publish("org/tiny-GGUF", quantized_files() | config)
    names = {
        "org/tiny-GGUF:Q8_0": Q8,
        "org/tiny-GGUF": Q4,  # not the one that happens to be in the cache
        "org/tiny-GGUF:q4_k_m": Q4,
        "hf.co/org/tiny-GGUF:Q4_K_M": Q4,
        "huggingface.co/org/tiny-GGUF:latest": Q4,
        "https://huggingface.co/org/tiny-GGUF": Q4,
        f"https://huggingface.co/org/tiny-GGUF/resolve/main/{Q8}?download=true": Q8,
        f"org/tiny-GGUF:{Q8.upper()}": Q8,
    }
    assert {name: locate(name, weights=True).name for name in names} == names
    assert open_checkpoint("org/tiny-GGUF").eos_ids == [0, 2]


def test_parts_in_a_folder_are_all_fetched(hub):
    parts = gguf_files("tiny-Q8_0.gguf", Type.Q8_0, tensors_a_part=8)
    assert len(parts) == 3
    hub.publish("org/split", {f"Q8_0/{name}": data for name, data in parts.items()} | gguf_files(Q4, Type.Q4_0))
    hub.publish("org/whole", quantized_files())
    hf_hub_download("org/split", "Q8_0/tiny-Q8_0-00001-of-00003.gguf")
    expected = open_checkpoint("org/whole:Q8_0").content_hash
    assert open_checkpoint("org/split:Q8_0/tiny-Q8_0-00001-of-00003.gguf").content_hash == expected
    assert open_checkpoint("org/split:q8_0").content_hash == expected


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("org/other", "unknown model 'org/other'"),
        ("org/tiny:Q5_K_M", "has no Q5_K_M file; put one of these after a colon: Q4_K_M, Q8_0$"),
        ("org/tiny:other.gguf", "has no file other.gguf; .*Q4_K_M, Q8_0$"),
        ("org/pickled", "has no file model.safetensors.* it has pytorch_model.bin"),
        ("org/gated", "is gated.*HF_TOKEN"),
        ("org/adapter", "is an adapter, not a model; serve org/tiny with --lora"),
    ],
)
def test_a_miss_says_what_there_is(hub, model, message):
    small = {name: data for name, data in files_of(tiny_llama()).items() if name.endswith(".json")}
    hub.publish("org/tiny", quantized_files())
    hub.publish("org/pickled", small | {"pytorch_model.bin": b"x"})
    hub.publish("org/gated", small)
    hub.publish("org/adapter", {"adapter_config.json": b'{"base_model_name_or_path": "org/tiny"}'})
    hub.gated.add("org/gated")
    for _ in range(2):  # the second time with what the first one cached
        with pytest.raises(SetupError, match=message):
            open_checkpoint(model)


def refuse_mamba(checkpoint):
    if checkpoint.config["model_type"] == "mamba":
        raise SetupError("mamba is unknown")


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("config.json", {"model_type": "mamba"}, "mamba"),
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("tokenizer.json", {"normalizer": {"type": "Novel"}}, "the tokenizer of org/tiny cannot be read"),
    ],
)
def test_a_folder_is_refused_before_its_weights_are_downloaded(hub, file, changes, named):
    hub.publish("org/tiny", with_json(files_of(tiny_llama()), file, **changes))
    for _ in range(2):
        with pytest.raises(SetupError, match=named):
            open_checkpoint("org/tiny", refuse_mamba)
    assert "model.safetensors" not in hub.sent


@pytest.mark.parametrize(("old", "new"), [(b"llama", b"mamba"), (b"gpt-2", b"viper")])
def test_a_gguf_file_is_refused_by_its_header_alone(hub, old, new):
    data = gguf_files(Q4)[Q4].replace(old, new)
    hub.publish("org/tiny", {Q4: data})
    with pytest.raises(SetupError, match=new.decode()):
        open_checkpoint("org/tiny")
    assert hub.sent[Q4] < len(data) / 4


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_long_header_is_read_in_steps(hub, tmp_path, takes_ranges):
    write_gguf(Path(tiny_llama()), tmp_path / Q4, extra=lambda writer: writer.add_array("notes", ["word"] * 30000))
    hub.publish("org/tiny", {Q4: (tmp_path / Q4).read_bytes()})
    hub.takes_ranges = takes_ranges
    assert open_checkpoint("org/tiny").content_hash == open_checkpoint(str(tmp_path / Q4)).content_hash


def test_a_partly_filled_cache_is_completed_at_its_own_commit(hub):
    files = files_of(tiny_llama())
    hub.publish("org/tiny", files | {"chat_template.jinja": b"first", "generation_config.json": b'{"top_k": 7}'})
    for name in files:  # all that a model must have
        hf_hub_download("org/tiny", name)
    hub.publish("org/tiny", files | {"chat_template.jinja": b"second"})
    text = open_checkpoint("org/tiny").text_files
    assert (text["chat_template.jinja"], json.loads(text["generation_config.json"])["top_k"]) == ("first", 7)
    assert hub.sent["model.safetensors"] == len(files["model.safetensors"])


def test_a_mirror_that_lists_only_branches_gives_a_model_and_completes_one(hub):
    hub.lists_commits = False
    for name in ("org/new", "org/begun"):
        hub.publish(name, files_of(tiny_llama()))
    hf_hub_download("org/begun", "config.json")
    expected = open_checkpoint(tiny_llama()).content_hash
    assert open_checkpoint("org/new").content_hash == open_checkpoint("org/begun").content_hash == expected


def test_a_copy_that_the_hubs_own_tool_made_needs_no_hub(hub):
    hub.publish("org/tiny", files_of(tiny_llama()))
    snapshot_download("org/tiny")
    hub.asked.clear()
    assert open_checkpoint("org/tiny").eos_ids == [2]
    assert hub.asked == []


def test_without_the_hub_a_known_gap_is_refused_and_an_unknown_one_is_warned_of(hub, caplog):
    files = files_of(tiny_llama())
    for name in ("org/listed", "org/unlisted"):
        hub.publish(name, files | {"chat_template.jinja": b"text"})
    (locate("org/listed", weights=True) / "chat_template.jinja").unlink()
    for name in files:
        hf_hub_download("org/unlisted", name)
    hub.is_down = True
    with pytest.raises(SetupError, match="not whole on this disk and could not be downloaded"):
        open_checkpoint("org/listed")
    assert open_checkpoint("org/unlisted").eos_ids == [2]
    assert "cannot say whether the cached copy of org/unlisted is whole" in caplog.text


@pytest.mark.parametrize("history_is_kept", [True, False])
def test_a_file_that_was_added_later_is_found(hub, history_is_kept):
    hub.publish("org/tiny", gguf_files(Q4, Type.Q4_0) | ({} if history_is_kept else gguf_files(Q8, Type.Q8_0)))
    locate("org/tiny", weights=True)
    if not history_is_kept:
        hub.commits.clear()
    hub.publish("org/tiny", quantized_files())
    assert locate("org/tiny:Q8_0", weights=True).name == Q8


def test_a_shard_of_other_towers_is_not_downloaded(hub):
    text = {name.replace("model.", "model.language_model."): array for name, array in tiny_llama_arrays().items()}
    index = dict.fromkeys(text, "text.safetensors") | {"model.visual.patches.weight": "vision.safetensors"}
    files = {name: data for name, data in files_of(tiny_llama()).items() if name.startswith("tokenizer")} | {
        "config.json": json.dumps({"model_type": "llava", "text_config": TINY_CONFIG}).encode(),
        "model.safetensors.index.json": json.dumps({"weight_map": index}).encode(),
        "text.safetensors": save(text),
        "vision.safetensors": b"not wanted",
    }
    hub.publish("org/sees", files)
    assert open_checkpoint("org/sees").tensors.keys() == tiny_llama_arrays().keys()
    assert "vision.safetensors" not in hub.sent


def test_text_files_come_without_the_weights(hub):
    hub.publish("org/tiny", files_of(tiny_llama()))
    assert read_text_files("org/tiny") == read_text_files(tiny_llama())
    assert "model.safetensors" not in hub.sent


def test_an_adapter_by_name_or_folder(hub):
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": save({"a": np.ones(1)})}
    hub.publish("org/adapter", files | {"optimizer.pt": b"not wanted"})
    hub.publish("org/tiny", files_of(tiny_llama()))
    folder = locate_adapter("org/adapter")
    assert files_of(folder) == files and locate_adapter(str(folder)) == folder
    for model in ("org/tiny", tiny_llama()):
        with pytest.raises(SetupError, match=r"has no adapter_config\.json"):
            locate_adapter(model)
