"""What a family's checkpoints and users can vary, beyond the config that transformers saves."""

import json
import random

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from baton.backends.ops import Route
from baton.backends.step import Span
from baton.checkpoints import open_checkpoint
from baton.models import load_network
from baton.models.lora import load_adapter
from baton.request.errors import SetupError
from tests.models.catalog import FAMILIES, FULL, GEMMA3, GEMMA4_EXPERTS, GPT_OSS, LFM2, SLIDING
from tests.models.invented import write_invented
from tests.models.test_lora import save_adapter
from tests.models.tiny import TINY, servable
from tests.support.logits import (
    BACKENDS,
    backend_on_cpu,
    baton_logits,
    divergence,
    random_tokens,
    save_random_model,
    transformers_logits,
)

TOKENS = random_tokens(40)


def change_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in without} | changes))


def logits_of(network, backend):
    executor = backend.executor(network, backend.cache(network.cache_shape, 4, 1), network.vocab_size)
    return executor.logits([Span(TOKENS, 0, [0, 1, 2], len(TOKENS), state=0)])


PHI3 = FAMILIES["phi3 with LongRoPE"][1]
OLDER_SPELLINGS = {
    "gemma3": (
        ("gemma3_text", GEMMA3 | {"layer_types": [SLIDING, FULL]}),
        ["rope_parameters", "layer_types", "head_dim", "tie_word_embeddings", "_sliding_window_pattern"],
        {
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8},
        },
    ),
    "gemma4": (
        ("gemma4_text", GEMMA4_EXPERTS),
        ["rope_parameters", "per_layer_config", "layer_types"],
        {"global_head_dim": 512, "num_global_key_value_heads": 1},
    ),
    "gpt_oss": (("gpt_oss", GPT_OSS), ["rope_parameters", "layer_types", "swiglu_alpha"], {}),
    "lfm2": (
        ("lfm2", LFM2),
        ["rope_parameters", "layer_types", "intermediate_size", "tie_word_embeddings"],
        {"full_attn_idxs": [1], "block_ff_dim": 96, "tie_embedding": True},
    ),
    "qwen3_5": (FAMILIES["qwen3_5"], ["rope_parameters", "layer_types"], {"full_attention_interval": 2}),
    "qwen3_moe": (FAMILIES["qwen3_moe"], ["num_local_experts"], {"num_experts": 8}),
    "phi3": (
        ("phi3", PHI3),
        ["rope_parameters"],
        {
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 32,
            "rope_scaling": {"type": "su"} | {k: PHI3["rope_parameters"][k] for k in ("short_factor", "long_factor")},
        },
    ),
}


@pytest.mark.parametrize("family", OLDER_SPELLINGS)
def test_a_config_as_older_versions_saved_it(tmp_path, family):
    (model_type, config), without, changes = OLDER_SPELLINGS[family]
    change_config(save_random_model(tmp_path, model_type, **config), without, **changes)
    expected = transformers_logits(tmp_path, TOKENS)
    assert divergence(expected, baton_logits(tmp_path, TOKENS, backend_on_cpu("cpu"))) < 1e-4


def test_long_rope_follows_the_context_and_not_the_request(tmp_path):
    backend, checkpoint = backend_on_cpu("cpu"), open_checkpoint(str(save_random_model(tmp_path, "phi3", **PHI3)))
    short, long = transformers_logits(tmp_path, TOKENS), transformers_logits(tmp_path, TOKENS * 2)[: len(TOKENS)]
    assert divergence(short, long) > 0.01
    for context, expected in ((64, short), (65, long), (None, long)):
        assert divergence(expected, logits_of(load_network(checkpoint, backend, context), backend)) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "lfm2_moe"])
def test_a_trainers_stacked_experts_give_the_same_bits(tmp_path, family):
    from transformers import AutoModelForCausalLM

    backend, checkpoint = backend_on_cpu("cpu"), open_checkpoint(str(write_invented(tmp_path, servable(family))))
    state = {
        name: each.float().numpy() for name, each in AutoModelForCausalLM.from_pretrained(tmp_path).state_dict().items()
    }
    assert any(name.endswith("experts.gate_up_proj") for name in state)
    saved, sent = (
        logits_of(load_network(each, backend), backend) for each in (checkpoint, checkpoint.with_arrays(state))
    )
    assert np.array_equal(saved, sent)


def test_mxfp4_experts_as_gpt_oss_stores_them(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain, packed = (save_random_model(tmp_path / name, "gpt_oss", **GPT_OSS) for name in ("plain", "packed"))
    floats, rng = load_file(plain / "model.safetensors"), np.random.default_rng(0)
    blocks = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = blocks.pop(name).shape
        values = blocks[f"{name}_blocks"] = rng.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = blocks[f"{name}_scales"] = rng.integers(120, 123, values.shape[:-1], np.uint8)
        widened = convert_moe_packed_tensors(torch.tensor(values), torch.tensor(scales), dtype=torch.float32)
        floats[name] = widened.contiguous().numpy()
    save_file(floats, plain / "model.safetensors", {"format": "pt"})
    save_file(blocks, packed / "model.safetensors")
    change_config(packed, quantization_config={"quant_method": "mxfp4"})
    expected = transformers_logits(plain, TOKENS)
    for backend in BACKENDS:  # the CPU's kernel rounds activations to 8 bits
        assert divergence(expected, baton_logits(packed, TOKENS, backend_on_cpu(backend))) < 3e-3


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gpt_oss", "lfm2_moe"])
def test_quantization_stays_close_and_leaves_routers_exact(tmp_path, family):
    exact, rounded = backend_on_cpu("cpu"), backend_on_cpu("cpu", "int8")
    checkpoint = open_checkpoint(str(write_invented(tmp_path, servable(family))))
    networks = [load_network(checkpoint, backend) for backend in (exact, rounded)]
    assert 0 < divergence(logits_of(networks[0], exact), logits_of(networks[1], rounded)) < 0.05
    routers = [[each.x.matrix for each in network.program if isinstance(each, Route)] for network in networks]
    assert routers[0]
    assert [each.bytes for each in routers[0]] == [each.bytes for each in routers[1]]


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 5}, "choose 5 of 4 experts"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "6 value heads"),
        ("qwen3_5", {"layer_types": ["linear_attention"]}, "layer_types has only 1"),
        ("qwen3_5", {"partial_rotary_factor": 0.2}, "3 elements"),
        ("gemma3", {"use_bidirectional_attention": True}, "encoder"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "encoder"),
        ("gemma4", {"num_kv_shared_layers": 3}, "layer 1 shares keys and values"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window"),
        ("gemma4", {"top_k_experts": None}, "top_k_experts"),
        ("lfm2", {"conv_L_cache": 1}, "two taps"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_by_name(tmp_path, family, change, named):
    change_config(write_invented(tmp_path, TINY[family]), **change)
    with pytest.raises(SetupError, match=named):
        load_network(open_checkpoint(str(tmp_path)), backend_on_cpu("cpu"))


@pytest.mark.parametrize("family", TINY)
def test_odd_settings_run_or_are_refused_clearly(tmp_path, family):
    rng, backend = random.Random(family), backend_on_cpu("cpu")
    checkpoint = open_checkpoint(str(write_invented(tmp_path, TINY[family])))
    keys = [*TINY[family], "rope_parameters", "rope_scaling", "rope_theta", "sliding_window", "layer_types"]
    values = [None, 0, 1, 2, 3, -1, 2**40, 0.5, 1e300, "text", True, [], [1], {}, {FULL: 1}, {FULL: {"rope_theta": 0}}]
    refused = 0
    for _ in range(80):
        checkpoint.config = TINY[family] | {rng.choice(keys): rng.choice(values)}
        try:
            network = load_network(checkpoint, backend)
        except SetupError:
            refused += 1
        else:
            backend.executor(network, backend.cache(network.cache_shape, 1, 1), 1)
    assert 0 < refused < 80


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "phi3", "gemma3"])
def test_an_adapter_on_every_linear_layer_equals_the_merged_model(tmp_path, family):
    import torch

    base, backend = str(write_invented(tmp_path / "base", servable(family))), backend_on_cpu("cpu")
    with torch.no_grad():
        expected = save_adapter(tmp_path / "lora", base).merge_and_unload().eval()(torch.tensor([TOKENS])).logits[0]
    network = load_network(open_checkpoint(base), backend, context=64)
    executor = backend.executor(network, backend.cache(network.cache_shape, 4, 1), network.vocab_size)
    executor.add_adapter("a", load_adapter(str(tmp_path / "lora"), network, backend).weights)
    adapted, plain = (executor.logits([Span(TOKENS, 0, [0, 1, 2], 40, state=0, adapter=name)]) for name in ("a", ""))
    assert divergence(expected.numpy(), adapted) < 1e-4 < 1e-2 < divergence(expected.numpy(), plain)
