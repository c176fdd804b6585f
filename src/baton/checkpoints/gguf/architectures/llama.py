"""Llama, and the families that differ from it in a few settings."""

import math
from collections.abc import Mapping

import numpy as np

from baton.checkpoints.gguf.architectures import common
from baton.checkpoints.gguf.architectures.common import DECODER_NAMES, HEAD_NORM_NAMES, Sizes, Translation
from baton.checkpoints.gguf.header import Header
from baton.checkpoints.stored import Stored
from baton.request.errors import SetupError


class _SmolLm3Sizes(Sizes):
    attention_rope_pattern: list[bool] | None = None


class _GraniteSizes(Sizes):
    attention_scale: float = 0.0  # for each of these, 0 stands for the usual
    embedding_scale: float = 0.0
    residual_scale: float = 0.0
    logit_scale: float = 0.0
    rope_scaling_finetuned: bool = True  # otherwise no layer has RoPE


class _Mistral3Sizes(Sizes):
    attention_temperature_scale: float = 0.0
    rope_scaling_yarn_log_multiplier: float = 0.0


def translate_llama(header: Header) -> Translation:
    translation = _translate(header, "llama", DECODER_NAMES, paired=True)
    if window := common.sizes_by_layer(header, "llama", Sizes).attention_sliding_window:
        translation.config.update(model_type="mistral", sliding_window=window)
    return translation


def translate_qwen2(header: Header) -> Translation:
    return _translate(header, "qwen2", DECODER_NAMES)


def translate_qwen3(header: Header) -> Translation:
    return _translate(header, "qwen3", DECODER_NAMES | HEAD_NORM_NAMES)


def translate_smollm3(header: Header) -> Translation:
    translation = _translate(header, "smollm3", DECODER_NAMES, paired=True)
    sizes = common.sizes_by_layer(header, "smollm3", _SmolLm3Sizes)
    translation.config["no_rope_layers"] = sizes.attention_rope_pattern
    return translation


def translate_granite(header: Header) -> Translation:
    sizes = common.sizes_by_layer(header, "granite", _GraniteSizes)
    translation = _translate(header, "granite", DECODER_NAMES, paired=True)
    if not sizes.rope_scaling_finetuned:
        raise SetupError(f"{header.path} is a Granite without RoPE, which is not supported")
    translation.config.update(
        attention_multiplier=sizes.attention_scale or 1 / math.sqrt(sizes.head_size),
        embedding_multiplier=sizes.embedding_scale or 1.0,
        residual_multiplier=sizes.residual_scale or 1.0,
        logits_scaling=sizes.logit_scale or 1.0,
    )
    return translation


def translate_mistral3(header: Header) -> Translation:
    sizes = common.sizes_by_layer(header, "mistral3", _Mistral3Sizes)
    translation = _translate(header, "mistral3", DECODER_NAMES, paired=True)
    translation.config["model_type"] = "ministral3"
    translation.config["rope_parameters"] |= common.yarn_betas(sizes) | {
        "mscale": 1.0,
        "mscale_all_dim": sizes.rope_scaling_yarn_log_multiplier,
        "llama_4_scaling_beta": sizes.attention_temperature_scale,
    }
    return translation


def _translate(header: Header, family: str, names: Mapping[str, str], paired: bool = False) -> Translation:
    sizes, tensors = common.sizes_by_layer(header, family, Sizes), common.tensors_of(header)
    if sizes.expert_count > 1:
        raise SetupError(f"{header.path} is a {family} mixture of experts, which is not supported")
    config = common.decoder_config(header, family, sizes)
    common.split_qkv(tensors, sizes)
    if paired:
        common.unpair_heads(tensors, sizes.head_size)
    stored = common.renamed(tensors, names)
    own_biases = ("q_proj.bias", "k_proj.bias", "v_proj.bias") if family == "qwen2" else ()
    for setting, block in (("attention_bias", ".self_attn."), ("mlp_bias", ".mlp.")):
        biases = [name for name in stored if block in name and name.endswith(".bias")]
        config[setting] = not all(name.endswith(own_biases) for name in biases)
        if config[setting]:
            _add_zero_biases(stored, block)
    return Translation(config, stored)


def _add_zero_biases(tensors: dict[str, Stored], block: str) -> None:
    """llama.cpp applies whichever biases a file has, where a config turns on all of a block's or none."""
    for name, weight in list(tensors.items()):
        if block in name and name.endswith("_proj.weight"):
            tensors.setdefault(name.replace(".weight", ".bias"), Stored.of(np.zeros(weight.shape[0], np.float32)))
