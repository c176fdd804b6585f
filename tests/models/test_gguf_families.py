"""Files that llama.cpp's converter wrote give what their safetensors give. This needs neither it nor transformers."""

import random
from dataclasses import replace

import numpy as np
import pytest

from baton.checkpoints import gguf, open_checkpoint
from baton.checkpoints.gguf.header import read_header
from baton.models import load_network
from baton.request.errors import SetupError
from tests.models.invented import write_invented
from tests.models.tiny import FIXTURES, FUSED, TINY
from tests.support.logits import backend_on_cpu, baton_logits, random_tokens

TOKENS = random_tokens(75, 32)


def with_header(monkeypatch, family, metadata=None, tensors=None):
    header = read_header(file := FIXTURES / f"{family}.gguf")
    changed = replace(header, metadata=header.metadata | (metadata or {}), tensors=header.tensors | (tensors or {}))
    monkeypatch.setattr(gguf, "read_header", lambda _: changed)
    return file


@pytest.mark.parametrize("name", [*TINY, *(f"{family}-fused" for family in FUSED)])
def test_a_file_gives_its_folders_logits(tmp_path, name):
    folder, backend = write_invented(tmp_path, TINY[name.removesuffix("-fused")]), backend_on_cpu("cpu")
    found = baton_logits(FIXTURES / f"{name}.gguf", TOKENS, backend)
    np.testing.assert_allclose(found, baton_logits(folder, TOKENS, backend), atol=5e-3)


def test_layers_that_only_draft_are_left_out(monkeypatch):
    file, backend = FIXTURES / "qwen3_5.gguf", backend_on_cpu("cpu")
    expected, entry = baton_logits(file, TOKENS, backend), read_header(file).tensors["blk.0.attn_norm.weight"]
    metadata = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, False]}
    drafting = {"blk.2.attn_norm.weight": entry, "blk.2.nextn.enorm.weight": entry}
    with_header(monkeypatch, "qwen3_5", {f"qwen35.{key}": value for key, value in metadata.items()}, drafting)
    assert np.array_equal(baton_logits(file, TOKENS, backend), expected)


def test_a_size_may_be_listed_for_each_layer_as_granite_4_has_it(monkeypatch):
    backend, key = backend_on_cpu("cpu"), "granite.attention.head_count_kv"
    expected = baton_logits(FIXTURES / "granite.gguf", TOKENS, backend)
    assert np.array_equal(baton_logits(with_header(monkeypatch, "granite", {key: [1, 1]}), TOKENS, backend), expected)


@pytest.mark.parametrize(
    ("family", "metadata", "named"),
    [
        ("qwen3_5", {"prism.hadamard.version": 1}, "Hadamard"),
        ("qwen3_5", {"qwen35.ssm.group_count": 4}, "6 value heads"),
        ("gemma3", {"gemma3.attention.causal": False}, "encoder"),
        ("gemma4", {"gemma4.attention.sliding_window_pattern": [True]}, "for each layer"),
        ("lfm2_moe", {"lfm2moe.expert_gating_func": 1}, "expert_gating_func"),
        ("granite", {"granite.rope.scaling.finetuned": False}, "without RoPE"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(monkeypatch, family, metadata, named):
    with pytest.raises(SetupError, match=named):
        open_checkpoint(str(with_header(monkeypatch, family, metadata)))


@pytest.mark.parametrize("family", TINY)
def test_odd_metadata_runs_or_is_refused_clearly(monkeypatch, family):
    rng, backend = random.Random(family), backend_on_cpu("cpu")
    metadata = read_header(FIXTURES / f"{family}.gguf").metadata
    keys = [key for key in metadata if key.startswith(metadata["general.architecture"])]
    values = [0, 1, 2, 3, 5, -1, 2**31 - 1, 2**40, 0.5, float("nan"), "text", True, [], [0], [1, 0], [True], [-3, 2]]
    refused = 0
    for _ in range(60):
        file = with_header(monkeypatch, family, {rng.choice(keys): rng.choice(values)})
        try:
            network = load_network(open_checkpoint(str(file)), backend)
        except SetupError:
            refused += 1
        else:
            backend.executor(network, backend.cache(network.cache_shape, 1, 1), 1)
    assert 0 < refused < 60
