"""What cannot be run correctly is refused by name."""

import json

import numpy as np
import pytest

from baton.checkpoints import open_checkpoint
from baton.models import load_network
from baton.request.errors import SetupError
from tests.support.logits import backend_on_cpu
from tests.support.models import TINY_CONFIG, tiny_llama, tiny_llama_arrays, write_tiny_llama

UP = "model.layers.1.mlp.up_proj.weight"


def load_with(folder, change):
    write_tiny_llama(folder)
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG | change))
    return load_network(open_checkpoint(str(folder)), backend_on_cpu("cpu"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["MambaForCausalLM"], "model_type": "mamba"}, "MambaForCausalLM"),
        ({"model_type": "llama5"}, "LlamaForCausalLM of the model_type 'llama5'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": None, "model_type": "bert"}, "bert"),
        ({"model_type": "granitemoehybrid", "num_local_experts": 0, "layer_types": ["mamba", "attention"]}, "Mamba"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2}, "experts"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 10.0}}}, "layer type"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_theta": float("inf")}, "rope_theta"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "model.layers.1.*only 1 layers"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[256, 128\].*\[64, 128\]"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "awq"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "3-bit"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}}, "marlin"),
    ],
)
def test_bad_config(tmp_path, change, named):
    with pytest.raises(SetupError, match=named) as caught:
        load_with(tmp_path, change)
    assert "\n" not in caught.value.message


@pytest.mark.parametrize("replacement", [None, np.zeros((128, 256), np.float32), np.zeros((256, 128), np.int32)])
def test_bad_tensor_from_a_trainer(replacement):
    arrays = {name: array for name, array in (tiny_llama_arrays() | {UP: replacement}).items() if array is not None}
    with pytest.raises(SetupError, match=UP):
        load_network(open_checkpoint(tiny_llama()).with_arrays(arrays), backend_on_cpu("cpu"))


def test_model_type_stands_in_for_architectures(tmp_path):
    assert len(load_with(tmp_path, {"architectures": None}).cache_shape.layers) == 2


def test_yarn_extends_the_context(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    assert load_with(tmp_path, {"rope_scaling": scaling}).context == 16384
