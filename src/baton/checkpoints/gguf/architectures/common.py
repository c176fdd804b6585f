"""The metadata, tensor names and layouts that most architectures share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct

from baton.checkpoints.gguf.header import Header
from baton.checkpoints.gguf.tensors import GgufTensor
from baton.checkpoints.stored import Stored
from baton.request.errors import SetupError

Size = Annotated[int, Meta(gt=0, lt=1 << 31)]
Tensors = dict[str, GgufTensor]  # by their names in the file

# `{}` is a layer's number. A name stands for its .weight and its .bias, unless it is listed whole.
DECODER_NAMES = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm": "model.norm",
    "output.weight": "lm_head.weight",
    "rope_freqs.weight": "rope_freqs.weight",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
}
HEAD_NORM_NAMES = {
    "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_norm",
    "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_norm",
}

_LAYER = re.compile(r"blk\.(\d+)\.")


@dataclass(frozen=True)
class Translation:
    config: dict[str, Any]  # spelled as in config.json
    tensors: dict[str, Stored]


class Sizes(Struct, kw_only=True):
    """The keys under an architecture's name, for `Header.section`. A family subclasses it for keys of its own."""

    block_count: Size
    context_length: Size
    embedding_length: Size
    feed_forward_length: Size
    attention_head_count: Size
    attention_head_count_kv: Size | None = None
    attention_key_length: Size | None = None
    attention_sliding_window: int | None = None
    attention_layer_norm_epsilon: float = 1e-5
    attention_layer_norm_rms_epsilon: float = 1e-5
    expert_count: int = 0
    rope_freq_base: float = 10000.0
    rope_dimension_count: Size | None = None
    rope_scale_linear: float | None = None  # the older spelling of a linear factor
    rope_scaling_type: str = "linear"
    rope_scaling_factor: float | None = None
    rope_scaling_original_context_length: Size | None = None
    rope_scaling_attn_factor: float | None = None

    @property
    def head_size(self) -> int:
        return self.attention_key_length or self.embedding_length // self.attention_head_count or 1

    @property
    def kv_heads(self) -> int:
        return self.attention_head_count_kv or self.attention_head_count


def tensors_of(header: Header) -> Tensors:
    return {name: GgufTensor.of(name, entry) for name, entry in header.tensors.items()}


def base_config(header: Header, model_type: str) -> dict[str, Any]:
    if "token_embd.weight" not in header.tensors:
        raise SetupError(f"{header.path} lacks the tensor token_embd.weight")
    return {
        "model_type": model_type,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }


def decoder_config(header: Header, model_type: str, sizes: Sizes) -> dict[str, Any]:
    return base_config(header, model_type) | {
        "num_hidden_layers": sizes.block_count,
        "max_position_embeddings": sizes.context_length,
        "hidden_size": sizes.embedding_length,
        "intermediate_size": sizes.feed_forward_length,
        "num_attention_heads": sizes.attention_head_count,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_size,
        "rms_norm_eps": sizes.attention_layer_norm_rms_epsilon,
        "rope_parameters": rope_parameters(sizes),
    }


def rope_parameters(sizes: Sizes) -> dict[str, Any]:
    """As llama.cpp reads them. It ignores `yarn_attn_factor`, and the two betas in all but a few families."""
    factor = sizes.rope_scaling_factor or sizes.rope_scale_linear
    kind = sizes.rope_scaling_type
    return {
        "rope_theta": sizes.rope_freq_base,
        "partial_rotary_factor": (sizes.rope_dimension_count or sizes.head_size) / sizes.head_size,
        "rope_type": "default" if kind == "none" or (kind in ("linear", "yarn") and not factor) else kind,
        "factor": factor or None,
        "original_max_position_embeddings": sizes.rope_scaling_original_context_length,
        "extra_gain": sizes.rope_scaling_attn_factor,  # multiplies the type's own; transformers has no such key
    }


def split_qkv(tensors: Tensors, sizes: Sizes) -> None:
    """Files may hold a layer's queries, keys and values as one tensor."""
    queries, keys = sizes.attention_head_count * sizes.head_size, sizes.kv_heads * sizes.head_size
    for name in [name for name in tensors if ".attn_qkv." in name]:
        for letter, piece in zip("qkv", tensors.pop(name).split(queries, keys, keys), strict=True):
            tensors[name.replace("qkv", letter)] = piece


def unpair_heads(tensors: Tensors, head_size: int) -> None:
    """Some families' files order a head's rows for turning neighbours, where transformers turns its halves."""
    for name, tensor in tensors.items():
        if ".attn_q." in name or ".attn_k." in name:
            tensors[name] = tensor.reordered(
                lambda rows: rows.reshape(-1, head_size // 2, 2).swapaxes(1, 2), head_size + head_size % 2
            )


def renamed(tensors: Tensors, names: Mapping[str, str]) -> dict[str, Stored]:
    """A tensor that is not in `names` is refused, because to leave it out would change the answers without a sign."""
    stored = {}
    for name, tensor in tensors.items():
        layer = _LAYER.match(name)
        pattern = f"blk.{{}}.{name[layer.end() :]}" if layer else name
        stem, _, ending = pattern.rpartition(".")
        new = names.get(pattern) or (stem in names and ending in ("weight", "bias") and f"{names[stem]}.{ending}")
        if not new:
            raise SetupError(f"{tensor.label!r:.300} is a tensor that Baton does not know in this architecture")
        stored[new.format(layer and layer[1])] = tensor.stored()
    return stored
