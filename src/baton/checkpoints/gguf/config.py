"""The config.json that a GGUF file's metadata amounts to."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from baton.checkpoints.gguf.header import Header
from baton.request.errors import SetupError

_ARCHITECTURES = ("gpt2", "llama", "qwen2", "qwen3")  # Mistral files call themselves llama

_Count = Annotated[int, Meta(gt=0)]


class _Sizes(Struct):
    block_count: _Count
    context_length: _Count
    embedding_length: _Count
    feed_forward_length: _Count
    attention_head_count: _Count
    attention_head_count_kv: _Count | None = None
    attention_key_length: _Count | None = None
    attention_sliding_window: int | None = None
    attention_layer_norm_epsilon: float = 1e-5
    attention_layer_norm_rms_epsilon: float = 1e-5
    expert_count: int = 0
    rope_freq_base: float = 10000.0
    rope_dimension_count: _Count | None = None
    rope_scale_linear: float | None = None  # the older spelling of a linear factor
    rope_scaling_type: str = "linear"
    rope_scaling_factor: float | None = None
    rope_scaling_original_context_length: _Count | None = None
    rope_scaling_yarn_attn_factor: float | None = None
    rope_scaling_yarn_beta_fast: float | None = None
    rope_scaling_yarn_beta_slow: float | None = None


def config_of(header: Header) -> dict[str, Any]:
    architecture = header.metadata.get("general.architecture")
    if architecture not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise SetupError(f"{header.path} has the unsupported architecture {architecture!r}; known: {known}")
    sizes = header.section(architecture, _Sizes)
    if sizes.expert_count > 1:
        raise SetupError(f"{header.path} is a mixture of experts, which is not supported")
    if "token_embd.weight" not in header.tensors:
        raise SetupError(f"{header.path} lacks the tensor token_embd.weight")
    return {
        "model_type": architecture,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
    } | (_gpt2(sizes) if architecture == "gpt2" else _decoder(architecture, sizes, header))


def _gpt2(sizes: _Sizes) -> dict[str, Any]:
    return {
        "n_layer": sizes.block_count,
        "n_positions": sizes.context_length,
        "n_embd": sizes.embedding_length,
        "n_inner": sizes.feed_forward_length,
        "n_head": sizes.attention_head_count,
        "layer_norm_epsilon": sizes.attention_layer_norm_epsilon,
    }


def _decoder(architecture: str, sizes: _Sizes, header: Header) -> dict[str, Any]:
    head_size = sizes.attention_key_length or sizes.embedding_length // sizes.attention_head_count or 1
    factor = sizes.rope_scaling_factor or sizes.rope_scale_linear
    config = {
        "num_hidden_layers": sizes.block_count,
        "max_position_embeddings": sizes.context_length,
        "hidden_size": sizes.embedding_length,
        "intermediate_size": sizes.feed_forward_length,
        "num_attention_heads": sizes.attention_head_count,
        "num_key_value_heads": sizes.attention_head_count_kv or sizes.attention_head_count,
        "head_dim": head_size,
        "rms_norm_eps": sizes.attention_layer_norm_rms_epsilon,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "rope_parameters": {
            "rope_theta": sizes.rope_freq_base,
            "partial_rotary_factor": (sizes.rope_dimension_count or head_size) / head_size,
            "rope_type": _rope_type(sizes.rope_scaling_type, factor),
            "factor": factor,
            "original_max_position_embeddings": sizes.rope_scaling_original_context_length,
            "attention_factor": sizes.rope_scaling_yarn_attn_factor,
            "beta_fast": sizes.rope_scaling_yarn_beta_fast,
            "beta_slow": sizes.rope_scaling_yarn_beta_slow,
        },
    }
    if architecture == "llama" and sizes.attention_sliding_window:
        config |= {"model_type": "mistral", "sliding_window": sizes.attention_sliding_window}
    return config


def _rope_type(name: str, factor: float | None) -> str:
    return "default" if name == "none" or (name == "linear" and not factor) else name
