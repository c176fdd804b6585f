"""Llama, and the decoder that its relatives share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from baton.backends.ops import Attention, KVShape, Loader, Matrix, Network, Ops, Tensor, Vector
from baton.checkpoints.checkpoint import Checkpoint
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


@dataclass(frozen=True)
class _Layer:
    attention_norm: Vector
    qkv: Matrix
    attention: Attention
    attention_out: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix


def load(checkpoint: Checkpoint, loader: Loader) -> Network:
    return load_decoder(checkpoint, loader, checkpoint.settings(Config))


def load_decoder(
    checkpoint: Checkpoint,
    loader: Loader,
    config: Config,
    *,
    window: int | None = None,
    full_layers: Collection[int] = (),  # those that ignore the window
    qkv_bias: bool = False,
    head_norms: bool = False,
) -> Network:
    width, inner, epsilon = config.hidden_size, config.intermediate_size, config.rms_norm_eps
    heads = config.num_attention_heads
    kv = KVShape(config.num_hidden_layers, config.num_key_value_heads or heads, config.head_dim or width // heads)
    if heads % kv.heads or kv.head_size % 2 or not kv.head_size:
        raise SetupError(f"{checkpoint.name}: {heads} heads of size {kv.head_size} cannot share {kv.heads} KV heads")
    checkpoint.check_depth("model.layers", kv.layers)
    function = activation(config.hidden_act)
    rope, context = load_rope(checkpoint, kv.head_size, config.max_position_embeddings)

    def norm(name: str, size: int = width) -> Vector:
        return loader.vector(checkpoint.vector(f"{name}.weight", size))

    def fused(prefix: str, parts: Sequence[tuple[str, int]], inputs: int, bias: bool) -> Matrix:
        weights = [checkpoint.weight(f"{prefix}.{name}_proj.weight", rows, inputs) for name, rows in parts]
        biases = [checkpoint.vector(f"{prefix}.{name}_proj.bias", rows) for name, rows in parts if bias]
        return loader.matrix(weights, np.concatenate(biases) if bias else None)

    def layer(index: int) -> _Layer:
        block = f"model.layers.{index}"
        attn, mlp = f"{block}.self_attn", f"{block}.mlp"
        queries, keys = heads * kv.head_size, kv.heads * kv.head_size
        return _Layer(
            attention_norm=norm(f"{block}.input_layernorm"),
            qkv=fused(attn, [("q", queries), ("k", keys), ("v", keys)], width, qkv_bias or config.attention_bias),
            attention=Attention(
                layer=index,
                heads=heads,
                scale=kv.head_size**-0.5,
                rope=rope,
                window=None if index in full_layers else window,
                query_norm=norm(f"{attn}.q_norm", kv.head_size) if head_norms else None,
                key_norm=norm(f"{attn}.k_norm", kv.head_size) if head_norms else None,
                norm_epsilon=epsilon,
            ),
            attention_out=fused(attn, [("o", width)], queries, config.attention_bias),
            mlp_norm=norm(f"{block}.post_attention_layernorm"),
            gate_up=fused(mlp, [("gate", inner), ("up", inner)], width, config.mlp_bias),
            down=fused(mlp, [("down", width)], inner, config.mlp_bias),
        )

    # The largest tensors go first, while memory is still empty.
    embeddings = head = loader.table(checkpoint.weight("model.embed_tokens.weight", config.vocab_size, width))
    if not config.tie_word_embeddings:
        head = loader.table(checkpoint.weight("lm_head.weight", config.vocab_size, width))
    layers = [layer(index) for index in range(kv.layers)]
    last_norm = norm("model.norm")

    def forward(ops: Ops) -> Tensor:
        x = ops.embed(embeddings)
        for each in layers:
            qkv = ops.linear(ops.rms_norm(x, each.attention_norm, epsilon), each.qkv)
            x = ops.linear(ops.attend(qkv, each.attention), each.attention_out, residual=x)
            gate_up = ops.linear(ops.rms_norm(x, each.mlp_norm, epsilon), each.gate_up)
            x = ops.linear(ops.activate(gate_up, function, gated=True), each.down, residual=x)
        return ops.rms_norm(x, last_norm, epsilon)

    return Network(forward, head, kv, config.vocab_size, context)
