"""gpt-oss."""

from baton.checkpoints.gguf.architectures import common
from baton.checkpoints.gguf.architectures.common import Sizes, Translation
from baton.checkpoints.gguf.header import Header

_NAMES = {
    **common.DECODER_NAMES,
    **common.EXPERT_NAMES,
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.attn_sinks.weight": "model.layers.{}.self_attn.sinks",
    "blk.{}.ffn_gate_inp.weight": "model.layers.{}.mlp.router.weight",
    "blk.{}.ffn_gate_inp.bias": "model.layers.{}.mlp.router.bias",
    "blk.{}.ffn_gate_exps.bias": "model.layers.{}.mlp.experts.gate_proj_bias",
    "blk.{}.ffn_up_exps.bias": "model.layers.{}.mlp.experts.up_proj_bias",
    "blk.{}.ffn_down_exps.bias": "model.layers.{}.mlp.experts.down_proj_bias",
}
del _NAMES["blk.{}.ffn_gate_up_exps.weight"]  # its halves would be taken for transformers' alternating rows


class _GptOssSizes(Sizes):
    rope_scaling_yarn_truncate: bool = False  # as the models were trained. Older files do not say


def translate(header: Header) -> Translation:
    sizes, tensors = header.section("gpt-oss", _GptOssSizes), common.tensors_of(header)
    common.split_qkv(tensors, sizes)
    config = common.decoder_config(header, "gpt_oss", sizes)
    config |= {
        "intermediate_size": sizes.expert_feed_forward_length,
        "num_local_experts": sizes.expert_count,
        "num_experts_per_tok": sizes.expert_used_count,
        "attention_bias": common.has_any(tensors, "attn_q.bias"),
        "sliding_window": sizes.attention_sliding_window or None,
        "layer_types": common.window_types(sizes, 2),
    }
    config["rope_parameters"] |= common.yarn_betas(sizes) | {"truncate": sizes.rope_scaling_yarn_truncate}
    return Translation(config, common.renamed(tensors, _NAMES))
