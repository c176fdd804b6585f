"""Qwen3.5: a gated DeltaNet in most layers and gated attention in the rest, with MLPs or with experts."""

from typing import Literal

import numpy as np

from baton.backends.ops import (
    Activate,
    Add,
    Convolve,
    DeltaRule,
    Experts,
    Floats,
    Multiply,
    Norm,
    Operation,
    Pick,
    Route,
)
from baton.models.exact_math import exp
from baton.models.experts import expert_matrices, router
from baton.models.llama import Decoder, DecoderConfig
from baton.models.settings import Count, layer_type


class Qwen35Config(DecoderConfig, kw_only=True):
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32768
    partial_rotary_factor: float | None = 0.25
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32


class Qwen35MoeConfig(Qwen35Config, kw_only=True):
    intermediate_size: Count = 1  # no layer has a plain MLP
    num_key_value_heads: Count | None = 2
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: Count = 256
    num_experts_per_tok: Count = 8


class Qwen35(Decoder):
    settings = Qwen35Config
    config: Qwen35Config
    head_norms = ("q_norm", "k_norm")
    norms_add_one = True
    partial_rope = True  # its three axes of position are all alike for text

    def block(self, x: Operation, layer: int, name: str) -> Operation:
        config, y = self.config, self.norm(x, f"{name}.input_layernorm")
        if (
            layer_type(config.layer_types, layer, "linear_attention", config.full_attention_interval)
            == "full_attention"
        ):
            x = self.attention(y, layer, f"{name}.self_attn", x)
        else:
            x = self.delta_net(y, f"{name}.linear_attn", x)
        return self.feed_forward(self.norm(x, f"{name}.post_attention_layernorm"), layer, f"{name}.mlp", x)

    def attention(self, x: Operation, layer: int, name: str, residual: Operation | None = None) -> Operation:
        """In q_proj, each head's query is followed by the gate for its result."""
        size, bias, doubled = self.head_size, self.config.attention_bias, 2 * self.heads
        counts = {"q": doubled, "k": self.kv_heads, "v": self.kv_heads}
        y = self.build.fused(x, [(f"{name}.{letter}_proj", count * size) for letter, count in counts.items()], bias)
        heads = np.arange(sum(counts.values()), dtype=np.float32)
        attended = self.attend(Pick(y, size, np.concatenate([heads[:doubled:2], heads[doubled:]])), layer, name)
        gate = Activate(Pick(y, size, heads[1:doubled:2]), "sigmoid")
        return self.build.linear(Multiply(attended, gate), f"{name}.o_proj", self.width, bias, residual)

    def delta_net(self, x: Operation, name: str, residual: Operation) -> Operation:
        build, config = self.build, self.config
        key_heads, key_size = config.linear_num_key_heads, config.linear_key_head_dim
        heads, size = config.linear_num_value_heads, config.linear_value_head_dim
        if heads % key_heads or key_size % 2 or key_size > 256 or size > 1024:
            raise self.refusal(f"{heads} value heads of size {size} cannot share {key_heads} key heads of {key_size}")
        qkv = build.linear(x, f"{name}.in_proj_qkv", 2 * key_heads * key_size + heads * size)
        mixed = Convolve(qkv, build.taps(f"{name}.conv1d", qkv.width, config.linear_conv_kernel_dim))
        y: Operation = DeltaRule(
            Activate(mixed, self.function),
            write=build.exact_linear(x, f"{name}.in_proj_b", heads),
            forget=build.exact_linear(x, f"{name}.in_proj_a", heads),
            forget_bias=build.checkpoint.vector(f"{name}.dt_bias", heads),
            rates=self._rates(name, heads),
            key_heads=key_heads,
            key_size=key_size,
            value_size=size,
        )
        gate = Activate(build.linear(x, f"{name}.in_proj_z", y.width), "silu")
        y = Multiply(Norm(y, build.vector(f"{name}.norm", size), self.epsilon), gate)
        if f"{name}.tiled_out_proj.weight" in build.checkpoint:
            # GGUF's columns take one value head of each key head in turn, and quantized columns cannot be reordered.
            order = np.arange(heads, dtype=np.float32).reshape(key_heads, -1).T.ravel()
            return build.linear(Pick(y, size, order), f"{name}.tiled_out_proj", self.width, residual=residual)
        return build.linear(y, f"{name}.out_proj", self.width, residual=residual)

    def _rates(self, name: str, heads: int) -> Floats:
        checkpoint = self.build.checkpoint
        if f"{name}.A" in checkpoint:  # GGUF's
            return checkpoint.vector(f"{name}.A", heads)
        return np.array([-exp(each) for each in checkpoint.vector(f"{name}.A_log", heads).clip(max=80)], np.float32)


class Qwen35Moe(Qwen35):
    settings = Qwen35MoeConfig
    config: Qwen35MoeConfig

    def feed_forward(self, x: Operation, layer: int, name: str, residual: Operation | None = None) -> Operation:
        build, config = self.build, self.config
        count, chosen, inner = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        shared: Operation = Multiply(
            self.mlp(x, f"{name}.shared_expert", config.shared_expert_intermediate_size),
            Activate(build.exact_linear(x, f"{name}.shared_expert_gate", 1), "sigmoid"),
        )
        route = Route(router(build, x, f"{name}.gate", count, chosen), chosen)
        matrices = expert_matrices(build, f"{name}.experts", count, self.width, inner, self.mlp_names)
        return Experts(x, route, *matrices, self.function, residual=Add(residual, shared) if residual else shared)
