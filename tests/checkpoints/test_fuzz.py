"""Seeded damage to a model's header and small files. It loads, or is refused in one line."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from baton.checkpoints import gguf, open_checkpoint
from baton.checkpoints.gguf.header import read_header
from baton.models import load_network
from baton.request.errors import SetupError
from baton.text.tokenizer import Tokenizer
from tests.checkpoints.gguf_files import write_gguf
from tests.support.logits import backend_on_cpu
from tests.support.models import tiny_llama

ROUNDS = 300
ODD_VALUES = [0, 1, 3, -1, 2**31, 2**64 - 1, 0.5, float("nan"), True, "", "a\nb", "llama", [], [0], ["a"], [[]]]
OPTIONAL_KEYS = [
    *(f"llama.{key}" for key in ("attention.key_length", "attention.sliding_window", "rope.dimension_count")),
    *(f"llama.rope.scaling.{key}" for key in ("type", "factor", "attn_factor", "original_context_length")),
    *(f"tokenizer.ggml.{key}" for key in ("scores", "add_bos_token", "add_eos_token", "eot_token_id")),
    *("general.sampling.temp", "general.name", "general.type"),
]


def loads(model, backend):
    try:
        with np.errstate(all="ignore"):
            checkpoint = open_checkpoint(str(model))
            load_network(checkpoint, backend)
            return bool(Tokenizer(checkpoint.text_files).vocabulary and checkpoint.content_hash)
    except SetupError as error:
        assert len(error.message) < 1000
        return False


@pytest.fixture
def file(tmp_path):
    write_gguf(Path(tiny_llama()), tmp_path / "tiny.gguf", Type.Q4_0, fuse_qkv=True)
    return tmp_path / "tiny.gguf"


def test_bytes_of_a_gguf_header(file):
    original, chance, backend = file.read_bytes(), random.Random(0), backend_on_cpu("cpu")
    tensor_list, loaded = original.index(b"output.weight"), 0
    for _ in range(ROUNDS):
        damaged = bytearray(original)
        at = chance.choice((0, tensor_list - 600, tensor_list, tensor_list + 400)) + chance.randrange(600)
        new = chance.choice([chance.randbytes(1), bytes([chance.randrange(44)]), b"\xff" * 8, bytes(4)])
        damaged[at : at + chance.choice([len(new)] * 9 + [0])] = new
        file.write_bytes(damaged)
        loaded += loads(file, backend)
    assert 0 < loaded < ROUNDS


def test_values_of_a_gguf_header(file, monkeypatch):
    original, chance, backend, loaded = read_header(file), random.Random(0), backend_on_cpu("cpu"), 0
    for _ in range(ROUNDS):
        keys = chance.sample([*original.metadata, *OPTIONAL_KEYS], chance.choice([1, 1, 2]))
        header = replace(original, metadata=original.metadata | {key: chance.choice(ODD_VALUES) for key in keys})
        monkeypatch.setattr(gguf, "read_header", lambda _, header=header: header)
        loaded += loads(file, backend)
    assert 0 < loaded < ROUNDS


def test_values_of_a_folders_files(tmp_path):
    keys = {
        "config.json": ["text_config", "quantization_config", "transformers_weights", "model_type", "eos_token_id"],
        "tokenizer.json": ["model", "added_tokens", "pre_tokenizer", "normalizer", "decoder", "post_processor"],
        "tokenizer_config.json": ["tokenizer_class", "added_tokens_decoder", "extra_special_tokens", "eos_token"],
        "special_tokens_map.json": ["eos_token", "image_token", "additional_special_tokens"],
        "generation_config.json": ["eos_token_id"],
        "added_tokens.json": ["<new>", ""],
        "modules.json": ["path"],
    }
    values = [*ODD_VALUES, None, {}, {"content": ""}, {"1": {"content": "a"}}, {"vocab": 1}, "BertTokenizer", "\ud800"]
    chance, backend, loaded = random.Random(0), backend_on_cpu("cpu"), 0
    for _ in range(ROUNDS):
        shutil.rmtree(tmp_path)
        shutil.copytree(tiny_llama(), tmp_path)
        path = tmp_path / chance.choice(list(keys))
        content = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(content | {chance.choice(keys[path.name]): chance.choice(values)}))
        loaded += loads(tmp_path, backend)
    assert 0 < loaded < ROUNDS
