"""Llama, and the decoder that its relatives share."""

from collections.abc import Collection

from msgspec import Struct

from baton.backends.network import Network
from baton.backends.ops import Activate, Attend, Embed, Operation
from baton.models.builder import Builder
from baton.models.exact_math import inverse_root
from baton.models.rope import load_rope
from baton.models.settings import Count, Positive, activation
from baton.request.errors import SetupError


class Config(Struct, kw_only=True):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False


def load(build: Builder) -> Network:
    return load_decoder(build, build.checkpoint.settings(Config))


def load_decoder(
    build: Builder,
    config: Config,
    *,
    window: int | None = None,
    full_layers: Collection[int] = (),  # those that ignore the window
    qkv_bias: bool = False,
    head_norms: bool = False,
) -> Network:
    width, inner, epsilon = config.hidden_size, config.intermediate_size, config.rms_norm_eps
    heads = config.num_attention_heads
    kv_heads, size = config.num_key_value_heads or heads, config.head_dim or width // heads
    if heads % kv_heads or size % 2 or not size:
        raise SetupError(f"{build.checkpoint.name}: {heads} heads of size {size} cannot share {kv_heads} KV heads")
    build.checkpoint.check_depth("model.layers", config.num_hidden_layers)
    function = activation(config.hidden_act)
    rope, context = load_rope(build.checkpoint, size, config.max_position_embeddings)

    def attention(x: Operation, name: str, window: int | None) -> Operation:
        parts = [
            (f"{name}.{part}_proj", count * size) for part, count in [("q", heads), ("k", kv_heads), ("v", kv_heads)]
        ]
        return Attend(
            build.fused(x, parts, qkv_bias or config.attention_bias),
            heads,
            kv_heads,
            size,
            scale=inverse_root(size),
            rope=rope,
            window=window,
            query_norm=build.vector(f"{name}.q_norm", size) if head_norms else None,
            key_norm=build.vector(f"{name}.k_norm", size) if head_norms else None,
            norm_epsilon=epsilon,
        )

    # The largest tensors go first, while memory is still empty.
    embeddings = head = build.table("model.embed_tokens", config.vocab_size, width)
    if not config.tie_word_embeddings:
        head = build.table("lm_head", config.vocab_size, width)
    x: Operation = Embed(embeddings)
    for index in range(config.num_hidden_layers):
        block = f"model.layers.{index}"
        y: Operation = build.rms_norm(x, f"{block}.input_layernorm", epsilon)
        y = attention(y, f"{block}.self_attn", None if index in full_layers else window)
        x = build.linear(y, f"{block}.self_attn.o_proj", width, config.attention_bias, residual=x)
        y = build.rms_norm(x, f"{block}.post_attention_layernorm", epsilon)
        y = build.fused(y, [(f"{block}.mlp.gate_proj", inner), (f"{block}.mlp.up_proj", inner)], config.mlp_bias)
        x = build.linear(
            Activate(y, function, gated=True), f"{block}.mlp.down_proj", width, config.mlp_bias, residual=x
        )
    return Network(build.rms_norm(x, "model.norm", epsilon), head, context)
