"""Every family's logits against transformers, on both backends."""

import json

import pytest
from tokenizers import Tokenizer

from baton.checkpoints import read_text_files
from baton.checkpoints.locate import locate
from tests.models.catalog import FAMILIES, MULTIMODAL, decoder
from tests.support.logits import (
    BACKENDS,
    backend_on_cpu,
    baton_logits,
    divergence,
    random_tokens,
    save_random_model,
    transformers_logits,
)
from tests.support.models import SMOLLM

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
ROPE_SPELLINGS = [
    {},
    {"rope_theta": 500, "rope_scaling": None},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
    {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", **YARN}},
    {"rope_scaling": {"type": "yarn", "factor": 2.0}},
    {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 64},
    {"rope_parameters": {"rope_type": "yarn", **YARN, "attention_factor": 1.3, "beta_fast": 8, "truncate": False}},
    {"rope_parameters": {"rope_type": "yarn", **YARN, "mscale": 2.0, "mscale_all_dim": 0.5, "beta_slow": 2}},
]
TEXT = (
    "The lighthouse keeper climbed 112 steps every evening, wound the clockwork, and wrote the weather in his log. "
    "In the winter of 1907 a storm broke the lamp, so he"
)


def assert_matches_transformers(folder, tokens):
    expected = transformers_logits(folder, tokens)
    for name in BACKENDS:
        assert divergence(expected, baton_logits(folder, tokens, backend_on_cpu(name))) < 1e-4, name


@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, family):
    model_type, config = FAMILIES[family]
    assert_matches_transformers(save_random_model(tmp_path, model_type, **config), random_tokens(75))


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_checkpoint_serves_its_text_model(tmp_path, model_type):
    save_random_model(tmp_path, model_type, **MULTIMODAL[model_type])
    tokens = random_tokens(40)
    assert (
        divergence(transformers_logits(tmp_path, tokens), baton_logits(tmp_path, tokens, backend_on_cpu("cpu"))) < 1e-4
    )


@pytest.mark.parametrize("spelling", ROPE_SPELLINGS, ids=json.dumps)
def test_rope_spelling(tmp_path, spelling):
    path = save_random_model(tmp_path, "llama", **decoder(2, 1, 128, num_hidden_layers=1)) / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if not key.startswith("rope_")}
    path.write_text(json.dumps(config | spelling))
    assert_matches_transformers(tmp_path, random_tokens(75))


@pytest.mark.parametrize("model", [SMOLLM, "distilbert/distilgpt2"])
def test_real_weights(model):
    tokens = Tokenizer.from_str(read_text_files(model)["tokenizer.json"]).encode(TEXT).ids
    assert_matches_transformers(locate(model, weights=True), tokens)
