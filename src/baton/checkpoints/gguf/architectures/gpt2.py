"""GPT-2."""

from baton.checkpoints.gguf.architectures import common
from baton.checkpoints.gguf.architectures.common import Sizes, Translation
from baton.checkpoints.gguf.header import Header

_NAMES = {
    "token_embd.weight": "wte.weight",
    "position_embd.weight": "wpe.weight",
    "output_norm": "ln_f",
    "output.weight": "lm_head.weight",
    "blk.{}.attn_norm": "h.{}.ln_1",
    "blk.{}.attn_qkv": "h.{}.attn.c_attn",
    "blk.{}.attn_output": "h.{}.attn.c_proj",
    "blk.{}.ffn_norm": "h.{}.ln_2",
    "blk.{}.ffn_up": "h.{}.mlp.c_fc",
    "blk.{}.ffn_down": "h.{}.mlp.c_proj",
}


def translate(header: Header) -> Translation:
    sizes = header.section("gpt2", Sizes)
    config = common.base_config(header, "gpt2") | {
        "n_layer": sizes.block_count,
        "n_positions": sizes.context_length,
        "n_embd": sizes.embedding_length,
        "n_inner": sizes.feed_forward_length,
        "n_head": sizes.attention_head_count,
        "layer_norm_epsilon": sizes.attention_layer_norm_epsilon,
    }
    return Translation(config, common.renamed(common.tensors_of(header), _NAMES))
