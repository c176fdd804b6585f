"""LFM2, with and without experts."""

from baton.checkpoints.gguf.architectures import common
from baton.checkpoints.gguf.architectures.common import Size, Sizes, Translation
from baton.checkpoints.gguf.header import Header
from baton.request.errors import SetupError

_NAMES = {
    **common.DECODER_NAMES,
    **{name: new.replace(".mlp.", ".feed_forward.") for name, new in common.EXPERT_NAMES.items()},
    "token_embd_norm": "model.embedding_norm",
    "blk.{}.attn_norm": "model.layers.{}.operator_norm",
    "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_layernorm",
    "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_layernorm",
    "blk.{}.attn_output": "model.layers.{}.self_attn.out_proj",
    "blk.{}.shortconv.in_proj": "model.layers.{}.conv.in_proj",
    "blk.{}.shortconv.conv": "model.layers.{}.conv.conv",
    "blk.{}.shortconv.out_proj": "model.layers.{}.conv.out_proj",
    "blk.{}.ffn_norm": "model.layers.{}.ffn_norm",
    "blk.{}.ffn_gate": "model.layers.{}.feed_forward.w1",
    "blk.{}.ffn_up": "model.layers.{}.feed_forward.w3",
    "blk.{}.ffn_down": "model.layers.{}.feed_forward.w2",
    "blk.{}.exp_probs_b.bias": "model.layers.{}.feed_forward.expert_bias",
}
_SIGMOID = 2


class _Lfm2Sizes(Sizes, kw_only=True):
    shortconv_l_cache: Size
    leading_dense_block_count: int = 0
    expert_gating_func: int = _SIGMOID
    expert_weights_scale: float = 0.0


def translate_lfm2(header: Header) -> Translation:
    return _translate(header, "lfm2", common.sizes_by_layer(header, "lfm2", _Lfm2Sizes))


def translate_lfm2moe(header: Header) -> Translation:
    sizes = common.sizes_by_layer(header, "lfm2moe", _Lfm2Sizes)
    if sizes.expert_gating_func != _SIGMOID:
        raise SetupError(f"{header.path} has an expert_gating_func other than the sigmoid, which is not supported")
    translation = _translate(header, "lfm2_moe", sizes)
    translation.config.update(
        num_dense_layers=sizes.leading_dense_block_count,
        num_experts=sizes.expert_count,
        num_experts_per_tok=sizes.expert_used_count,
        moe_intermediate_size=sizes.expert_feed_forward_length,
        use_expert_bias=any(name.endswith("expert_bias") for name in translation.tensors),
        routed_scaling_factor=sizes.expert_weights_scale or 1.0,
    )
    return translation


def _translate(header: Header, model_type: str, sizes: _Lfm2Sizes) -> Translation:
    if sizes.attention_sliding_window:
        raise SetupError(f"{header.path} is an LFM2 with a sliding window, which is not supported")
    tensors = common.tensors_of(header)
    common.split_qkv(tensors, sizes)
    tensors |= {name: common.as_convolution(each) for name, each in tensors.items() if name.endswith(".conv.weight")}
    config = common.decoder_config(header, model_type, sizes) | {
        "layer_types": ["full_attention" if count else "conv" for count in sizes.attention_head_count_kv_by_layer]
        or None,
        "norm_eps": sizes.attention_layer_norm_rms_epsilon,
        "conv_L_cache": sizes.shortconv_l_cache,
        "conv_bias": common.has_any(tensors, ".conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }
    return Translation(config, common.renamed(tensors, _NAMES))
