"""Qwen3's mixture of experts, and Qwen3.5 with and without one."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.checkpoints.gguf.architectures import common
from baton.checkpoints.gguf.architectures.common import Size, Sizes, Tensors, Translation
from baton.checkpoints.gguf.header import Header
from baton.request.errors import SetupError

_QWEN3_NAMES = common.DECODER_NAMES | common.HEAD_NORM_NAMES | common.EXPERT_NAMES
_QWEN35_NAMES = _QWEN3_NAMES | {
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.attn_qkv.weight": "model.layers.{}.linear_attn.in_proj_qkv.weight",
    "blk.{}.attn_gate.weight": "model.layers.{}.linear_attn.in_proj_z.weight",
    "blk.{}.ssm_beta.weight": "model.layers.{}.linear_attn.in_proj_b.weight",
    "blk.{}.ssm_alpha.weight": "model.layers.{}.linear_attn.in_proj_a.weight",
    "blk.{}.ssm_conv1d.weight": "model.layers.{}.linear_attn.conv1d.weight",
    "blk.{}.ssm_dt.bias": "model.layers.{}.linear_attn.dt_bias",
    "blk.{}.ssm_a": "model.layers.{}.linear_attn.A",  # -exp(A_log)
    "blk.{}.ssm_norm.weight": "model.layers.{}.linear_attn.norm.weight",
    "blk.{}.ssm_out.weight": "model.layers.{}.linear_attn.out_proj.weight",
    "blk.{}.ffn_gate_inp_shexp.weight": "model.layers.{}.mlp.shared_expert_gate.weight",
    "blk.{}.ffn_gate_shexp.weight": "model.layers.{}.mlp.shared_expert.gate_proj.weight",
    "blk.{}.ffn_up_shexp.weight": "model.layers.{}.mlp.shared_expert.up_proj.weight",
    "blk.{}.ffn_down_shexp.weight": "model.layers.{}.mlp.shared_expert.down_proj.weight",
}
_TILED_NAMES = {"blk.{}.ssm_out.weight": "model.layers.{}.linear_attn.tiled_out_proj.weight"}


class _Qwen35Sizes(Sizes, kw_only=True):
    ssm_conv_kernel: Size
    ssm_state_size: Size  # of a key head
    ssm_group_count: Size  # key heads
    ssm_time_step_rank: Size  # value heads
    ssm_inner_size: Size  # all values
    attention_recurrent_layers: list[bool] | None = None
    full_attention_interval: Size = 4
    nextn_predict_layers: int = 0  # at the end, only for drafts
    expert_shared_feed_forward_length: int = 0


def translate_qwen3moe(header: Header) -> Translation:
    sizes, tensors = header.section("qwen3moe", Sizes), common.tensors_of(header)
    common.split_qkv(tensors, sizes)
    config = common.decoder_config(header, "qwen3_moe", sizes) | _experts(sizes)
    config["attention_bias"] = common.has_any(tensors, "attn_q.bias")
    config["mlp_only_layers"] = [at for at in range(sizes.block_count) if f"blk.{at}.ffn_gate.weight" in tensors]
    return Translation(config | {"norm_topk_prob": True}, common.renamed(tensors, _QWEN3_NAMES))


def translate_qwen35(header: Header) -> Translation:
    return _translate(header, "qwen3_5", header.section("qwen35", _Qwen35Sizes))


def translate_qwen35moe(header: Header) -> Translation:
    sizes = header.section("qwen35moe", _Qwen35Sizes)
    translation = _translate(header, "qwen3_5_moe", sizes)
    shared = sizes.expert_shared_feed_forward_length or sizes.feed_forward_length
    translation.config.update(_experts(sizes), shared_expert_intermediate_size=shared)
    return translation


def _experts(sizes: Sizes) -> dict[str, Any]:
    return {
        "num_experts": sizes.expert_count,
        "num_experts_per_tok": sizes.expert_used_count,
        "moe_intermediate_size": sizes.expert_feed_forward_length,
        "intermediate_size": sizes.feed_forward_length or sizes.expert_feed_forward_length,
    }


def _translate(header: Header, model_type: str, sizes: _Qwen35Sizes) -> Translation:
    heads, layers = sizes.ssm_time_step_rank, sizes.block_count - max(sizes.nextn_predict_layers, 0)
    if heads % sizes.ssm_group_count or sizes.ssm_inner_size % heads:
        raise SetupError(f"{header.path}: {heads} value heads do not fit its other ssm.* keys")
    drafting = tuple(f"blk.{layer}." for layer in range(max(layers, 0), sizes.block_count))
    tensors = {name: each for name, each in common.tensors_of(header).items() if not name.startswith(drafting)}
    usual = [(layer + 1) % sizes.full_attention_interval > 0 for layer in range(layers)]
    recurrent = (sizes.attention_recurrent_layers or usual)[:layers]
    queries, keys = 2 * sizes.attention_head_count * sizes.head_size, sizes.kv_heads * sizes.head_size
    for layer, is_recurrent in enumerate(recurrent):
        if is_recurrent:
            _restore_delta_net(tensors, layer, sizes)
        else:
            common.split(tensors, layer, "attn_qkv", attn_q=queries, attn_k=keys, attn_v=keys)
        if (gate := tensors.get(name := f"blk.{layer}.ffn_gate_inp_shexp.weight")) and len(gate.shape) == 1:
            tensors[name] = gate.changed(lambda values: values[None], 1, *gate.shape)
    common.lower_norms(tensors, but="ssm_norm")
    config = common.decoder_config(header, model_type, sizes) | {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "attention_bias": common.has_any(tensors, "attn_q.bias"),
        "linear_conv_kernel_dim": sizes.ssm_conv_kernel,
        "linear_num_key_heads": sizes.ssm_group_count,
        "linear_key_head_dim": sizes.ssm_state_size,
        "linear_num_value_heads": heads,
        "linear_value_head_dim": sizes.ssm_inner_size // heads,
    }
    is_tiled = heads > sizes.ssm_group_count > 1
    return Translation(config, common.renamed(tensors, _QWEN35_NAMES | _TILED_NAMES if is_tiled else _QWEN35_NAMES))


def _restore_delta_net(tensors: Tensors, layer: int, sizes: _Qwen35Sizes) -> None:
    """Files take one value head of each key head in turn, where transformers keeps each key head's together."""
    key_heads, heads, values = sizes.ssm_group_count, sizes.ssm_time_step_rank, sizes.ssm_inner_size
    keys = 2 * key_heads * sizes.ssm_state_size
    common.split(tensors, layer, "attn_qkv_gate", attn_qkv=keys + values, attn_gate=values)
    common.split(tensors, layer, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)

    def grouped(first: int, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.concatenate(
            [rows[:first], rows[first:].reshape(heads // key_heads, key_heads, -1).swapaxes(0, 1).flat]
        )

    layouts = dict.fromkeys(("ssm_beta.weight", "ssm_alpha.weight", "ssm_dt.bias", "ssm_a"), (0, heads))
    layouts |= {"attn_qkv.weight": (keys, values), "ssm_conv1d.weight": (keys, values), "attn_gate.weight": (0, values)}
    for ending, (first, count) in layouts.items():
        if (name := f"blk.{layer}.{ending}") in tensors and heads > key_heads:
            tensors[name] = tensors[name].reordered(partial(grouped, first), first + count)
    if (name := f"blk.{layer}.ssm_conv1d.weight") in tensors:
        tensors[name] = common.as_convolution(tensors[name])
