"""The metadata, tensor names and layouts that most architectures share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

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
EXPERT_NAMES = {
    "blk.{}.ffn_gate_inp.weight": "model.layers.{}.mlp.gate.weight",
    "blk.{}.ffn_gate_exps.weight": "model.layers.{}.mlp.experts.gate_proj",
    "blk.{}.ffn_up_exps.weight": "model.layers.{}.mlp.experts.up_proj",
    "blk.{}.ffn_gate_up_exps.weight": "model.layers.{}.mlp.experts.gate_up_proj",
    "blk.{}.ffn_down_exps.weight": "model.layers.{}.mlp.experts.down_proj",
}

_LAYER = re.compile(r"blk\.(\d+)\.")


@dataclass(frozen=True)
class Translation:
    config: dict[str, Any]  # spelled as in config.json
    tensors: dict[str, Stored]


class Sizes(Struct, kw_only=True):
    """The keys under an architecture's name, for `Header.section`. A family subclasses it for keys of its own."""

    block_count: Annotated[int, Meta(gt=0, le=4096)]
    context_length: Size
    embedding_length: Size
    feed_forward_length: Size | None = None
    feed_forward_length_by_layer: list[int] = []
    attention_head_count: Size
    attention_head_count_kv: Size | None = None
    attention_head_count_kv_by_layer: list[int] = []
    attention_causal: bool = True
    attention_key_length: Size | None = None
    attention_sliding_window: int | None = None
    attention_layer_norm_epsilon: float = 1e-5
    attention_layer_norm_rms_epsilon: float = 1e-5
    attention_sliding_window_pattern: list[bool] | Size | None = None
    expert_count: int = 0
    expert_used_count: int = 0
    expert_feed_forward_length: int = 0
    rope_freq_base: float = 10000.0
    rope_dimension_count: Size | None = None
    rope_scale_linear: float | None = None  # the older spelling of a linear factor
    rope_scaling_type: str = "linear"
    rope_scaling_factor: float | None = None
    rope_scaling_original_context_length: Size | None = None
    rope_scaling_attn_factor: float | None = None
    rope_scaling_yarn_beta_fast: float | None = None
    rope_scaling_yarn_beta_slow: float | None = None

    @property
    def head_size(self) -> int:
        return self.attention_key_length or self.embedding_length // self.attention_head_count or 1

    @property
    def kv_heads(self) -> int:
        return self.attention_head_count_kv or self.attention_head_count


S = TypeVar("S", bound=Sizes)


def sizes_by_layer(header: Header, family: str, schema: type[S]) -> S:
    """For a family whose files may list a size for each layer. The plain key then has the first that is not 0."""
    metadata = dict(header.metadata)
    for key in (f"{family}.feed_forward_length", f"{family}.attention.head_count_kv"):
        if isinstance(listed := metadata.get(key), list):
            metadata |= {key: next(filter(None, listed), None), f"{key}_by_layer": listed}
    return replace(header, metadata=metadata).section(family, schema)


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
    if not sizes.attention_causal:
        raise SetupError(f"{header.path} is a {model_type} encoder, which is not supported")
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


def yarn_betas(sizes: Sizes) -> dict[str, Any]:
    return {"beta_fast": sizes.rope_scaling_yarn_beta_fast, "beta_slow": sizes.rope_scaling_yarn_beta_slow}


def window_types(sizes: Sizes, full_every: int) -> list[str]:
    """The file lists the layers that have a window, or says how often one has none, or leaves that to its family."""
    pattern = sizes.attention_sliding_window_pattern or full_every
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern > 0 for layer in range(sizes.block_count)]
    return ["sliding_attention" if has and sizes.attention_sliding_window else "full_attention" for has in pattern]


def split(tensors: Tensors, layer: int, fused: str, **rows: int) -> None:
    """If the layer has the tensor `fused`, its pieces take its place."""
    for ending in ("weight", "bias"):
        if whole := tensors.pop(f"blk.{layer}.{fused}.{ending}", None):
            names = [f"blk.{layer}.{name}.{ending}" for name in rows]
            tensors.update(zip(names, whole.split(*rows.values()), strict=True))


def split_qkv(tensors: Tensors, sizes: Sizes) -> None:
    """Files may hold a layer's queries, keys and values as one tensor."""
    queries, keys = sizes.attention_head_count * sizes.head_size, sizes.kv_heads * sizes.head_size
    for layer in range(sizes.block_count):
        split(tensors, layer, "attn_qkv", attn_q=queries, attn_k=keys, attn_v=keys)


def has_any(tensors: Tensors, ending: str) -> bool:
    return any(name.endswith(ending) for name in tensors)


def lower_norms(tensors: Tensors, but: str = "-") -> None:
    """Where a family multiplies by 1 + a norm's weight, its files hold that sum."""
    for name, tensor in tensors.items():
        if name.endswith("norm.weight") and but not in name:
            tensors[name] = tensor.changed(lambda values: values - 1)


def as_convolution(tensor: GgufTensor) -> GgufTensor:
    """Files leave out the middle axis of [channels, 1, taps]."""
    return tensor.changed(lambda values: values[:, None], tensor.shape[0], 1, *tensor.shape[1:])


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
