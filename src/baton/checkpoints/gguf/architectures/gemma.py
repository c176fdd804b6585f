"""Gemma 3 and Gemma 4."""

from typing import Any

import numpy as np

from baton.checkpoints.gguf.architectures import common
from baton.checkpoints.gguf.architectures.common import Size, Sizes, Translation
from baton.checkpoints.gguf.header import Header
from baton.checkpoints.stored import Stored
from baton.request.errors import SetupError

_GEMMA3_NAMES = {
    **common.DECODER_NAMES,
    **common.HEAD_NORM_NAMES,
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
    "blk.{}.post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
}
_GEMMA4_NAMES = {
    **_GEMMA3_NAMES,
    **{name: new.replace(".mlp.", ".") for name, new in common.EXPERT_NAMES.items()},
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "blk.{}.inp_gate": "model.layers.{}.per_layer_input_gate",
    "blk.{}.proj": "model.layers.{}.per_layer_projection",
    "blk.{}.post_norm": "model.layers.{}.post_per_layer_input_norm",
    "blk.{}.layer_output_scale.weight": "model.layers.{}.layer_scalar",
    "blk.{}.ffn_gate_inp.weight": "model.layers.{}.router.proj.weight",
    "blk.{}.ffn_gate_inp.scale": "model.layers.{}.router.scale",
    "blk.{}.ffn_down_exps.scale": "model.layers.{}.router.per_expert_scale",
    "blk.{}.pre_ffw_norm_2": "model.layers.{}.pre_feedforward_layernorm_2",
    "blk.{}.post_ffw_norm_1": "model.layers.{}.post_feedforward_layernorm_1",
    "blk.{}.post_ffw_norm_2": "model.layers.{}.post_feedforward_layernorm_2",
}
_LAYERS_OF_27B = 62  # which alone scales its scores by its width a head. Files do not say so


class _GemmaSizes(Sizes):
    rope_freq_base_swa: float = 10000.0
    final_logit_softcapping: float | None = None


class _Gemma4Sizes(_GemmaSizes, kw_only=True):
    attention_key_length_swa: Size
    attention_shared_kv_layers: int = 0
    embedding_length_per_layer_input: int = 0


def translate_gemma3(header: Header) -> Translation:
    sizes, tensors = header.section("gemma3", _GemmaSizes), common.tensors_of(header)
    common.split_qkv(tensors, sizes)
    common.lower_norms(tensors)
    is_27b = sizes.block_count == _LAYERS_OF_27B
    scalar = sizes.embedding_length // sizes.attention_head_count if is_27b else sizes.head_size
    config = _config(header, "gemma3", sizes, tensors) | {"query_pre_attn_scalar": scalar}
    return Translation(config, common.renamed(tensors, _GEMMA3_NAMES))


def translate_gemma4(header: Header) -> Translation:
    sizes, tensors = common.sizes_by_layer(header, "gemma4", _Gemma4Sizes), common.tensors_of(header)
    config = _config(header, "gemma4", sizes, tensors)
    counts = sizes.attention_head_count_kv_by_layer or [sizes.kv_heads] * sizes.block_count
    if not len(counts) == len(config["layer_types"]) == sizes.block_count:
        raise SetupError(f"{header.path} does not list a window and a number of KV heads for each layer")
    heads = {}
    for layer, (kind, count) in enumerate(zip(config["layer_types"], counts, strict=True)):
        size = sizes.head_size if kind == "full_attention" else sizes.attention_key_length_swa
        heads[str(layer)] = {"head_dim": size, "num_key_value_heads": count}
        queries, keys = sizes.attention_head_count * size, max(count, 0) * size
        common.split(tensors, layer, "attn_qkv", attn_q=queries, attn_k=keys, attn_v=keys)
    own_inputs = tensors.get("per_layer_token_embd.weight")
    config |= {
        "per_layer_config": heads,
        "attention_k_eq_v": any(name.replace("attn_k.", "attn_v.") not in tensors for name in tensors),
        "num_kv_shared_layers": sizes.attention_shared_kv_layers,
        "use_double_wide_mlp": len(set(sizes.feed_forward_length_by_layer)) > 1,
        "hidden_size_per_layer_input": sizes.embedding_length_per_layer_input,
        "vocab_size_per_layer_input": own_inputs.shape[0] if own_inputs else 0,
        "enable_moe_block": common.has_any(tensors, "ffn_gate_inp.weight"),
        "num_experts": sizes.expert_count,
        "top_k_experts": sizes.expert_used_count,
        "moe_intermediate_size": sizes.expert_feed_forward_length,
    }
    stored = common.renamed(tensors, _GEMMA4_NAMES)
    for layer in range(sizes.block_count):
        stored.setdefault(f"model.layers.{layer}.layer_scalar", Stored.of(np.ones(1, np.float32)))
    return Translation(config, stored)


def _config(header: Header, model_type: str, sizes: _GemmaSizes, tensors: common.Tensors) -> dict[str, Any]:
    """The file's RoPE scaling is for the layers without a window."""
    local = {"rope_theta": sizes.rope_freq_base_swa, "use_divisors": False}
    return common.decoder_config(header, model_type, sizes) | {
        "rope_parameters": {"full_attention": common.rope_parameters(sizes), "sliding_attention": local},
        "sliding_window": sizes.attention_sliding_window or None,
        "layer_types": common.window_types(sizes, 6),
        "final_logit_softcapping": sizes.final_logit_softcapping or None,
        "attention_bias": common.has_any(tensors, "attn_output.bias"),
    }
