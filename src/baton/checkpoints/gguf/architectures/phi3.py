"""Phi-3 and Phi-4."""

from baton.checkpoints.gguf.architectures import common
from baton.checkpoints.gguf.architectures.common import Sizes, Translation
from baton.checkpoints.gguf.header import Header

_NAMES = common.DECODER_NAMES | {
    "rope_factors_long.weight": "rope_factors_long.weight",
    "rope_factors_short.weight": "rope_factors_short.weight",
    "blk.{}.attn_qkv.weight": "model.layers.{}.self_attn.qkv_proj.weight",
    "blk.{}.ffn_up": "model.layers.{}.mlp.gate_up_proj",
}


def translate(header: Header) -> Translation:
    sizes, tensors = header.section("phi3", Sizes), common.tensors_of(header)
    config = common.decoder_config(header, "phi3", sizes)
    config |= {
        "original_max_position_embeddings": sizes.rope_scaling_original_context_length,
        "sliding_window": sizes.attention_sliding_window or None,
    }
    if "rope_factors_long.weight" in tensors:  # the file's attn_factor is the whole gain
        config["rope_parameters"] |= {"rope_type": "longrope", "attention_factor": 1.0}
    return Translation(config, common.renamed(tensors, _NAMES))
