"""Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping

import numpy as np

from baton.checkpoints.gguf.architectures import common
from baton.checkpoints.gguf.architectures.common import DECODER_NAMES, HEAD_NORM_NAMES, Sizes, Translation
from baton.checkpoints.gguf.header import Header
from baton.checkpoints.stored import Stored
from baton.request.errors import SetupError


def translate_llama(header: Header) -> Translation:
    translation = _translate(header, "llama", DECODER_NAMES, paired=True)
    if window := header.section("llama", Sizes).attention_sliding_window:
        translation.config.update(model_type="mistral", sliding_window=window)
    return translation


def translate_qwen2(header: Header) -> Translation:
    return _translate(header, "qwen2", DECODER_NAMES)


def translate_qwen3(header: Header) -> Translation:
    return _translate(header, "qwen3", DECODER_NAMES | HEAD_NORM_NAMES)


def _translate(header: Header, family: str, names: Mapping[str, str], paired: bool = False) -> Translation:
    sizes, tensors = header.section(family, Sizes), common.tensors_of(header)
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
