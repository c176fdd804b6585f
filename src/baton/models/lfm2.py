"""LFM2: a gated short convolution in most layers and attention in the rest, with MLPs or with experts."""

from typing import Literal

import numpy as np
from msgspec import field

from baton.backends.ops import Activation, Convolve, Experts, Multiply, Operation, Route, Slice
from baton.models.experts import expert_matrices, router
from baton.models.llama import Decoder, DecoderConfig
from baton.models.settings import Count, Positive, Size, layer_type


class Lfm2Config(DecoderConfig, kw_only=True):
    intermediate_size: Count = 12288
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 128000
    rope_theta: float | None = 1e6
    norm_eps: Positive = 1e-5
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None  # its older name
    layer_types: list[Literal["full_attention", "conv"]] | None = None
    full_attn_idxs: list[int] | None = None
    conv_bias: bool = False
    taps: Count = field(default=3, name="conv_L_cache")
    block_ff_dim: Count | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    def __post_init__(self) -> None:
        if self.tie_embedding is not None:
            self.tie_word_embeddings = self.tie_embedding


class Lfm2MoeConfig(Lfm2Config, kw_only=True):
    intermediate_size: Count = 7168
    moe_intermediate_size: Count = 1792
    num_dense_layers: Size = 2
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0


class Lfm2(Decoder):
    settings = Lfm2Config
    config: Lfm2Config
    final_norm = "model.embedding_norm"
    mlp_names = ("w1", "w3", "w2")
    head_norms = ("q_layernorm", "k_layernorm")

    def block(self, x: Operation, layer: int, name: str) -> Operation:
        config, y = self.config, self.norm(x, f"{name}.operator_norm")
        if config.layer_types is None and config.full_attn_idxs is not None:
            attends = layer in config.full_attn_idxs
        else:
            attends = layer_type(config.layer_types, layer, "conv", 1) == "full_attention"
        x = self.attention(y, layer, f"{name}.self_attn", x) if attends else self.convolution(y, f"{name}.conv", x)
        return self.feed_forward(self.norm(x, f"{name}.ffn_norm"), layer, f"{name}.feed_forward", x)

    def attention(self, x: Operation, layer: int, name: str, residual: Operation | None = None) -> Operation:
        y = self.attend(self.qkv(x, name), layer, name)
        return self.build.linear(y, f"{name}.out_proj", self.width, residual=residual)

    def convolution(self, x: Operation, name: str, residual: Operation) -> Operation:
        build, width, biased = self.build, self.width, self.config.conv_bias
        y = build.linear(x, f"{name}.in_proj", 3 * width, biased)
        gate_in, gate_out, values = (Slice(y, start, start + width) for start in range(0, y.width, width))
        taps = build.taps(f"{name}.conv", width, self.config.taps)
        bias = build.checkpoint.vector(f"{name}.conv.bias", width) if biased else None
        mixed = Multiply(Convolve(Multiply(gate_in, values), taps, bias), gate_out)
        return build.linear(mixed, f"{name}.out_proj", width, biased, residual)

    def feed_forward(self, x: Operation, layer: int, name: str, residual: Operation | None = None) -> Operation:
        config = self.config
        inner = config.block_ff_dim or config.intermediate_size
        if config.block_auto_adjust_ff_dim:
            inner = 2 * inner // 3
            if config.block_ffn_dim_multiplier is not None:
                inner = int(config.block_ffn_dim_multiplier * inner)
                inner += -inner % config.block_multiple_of
        return self.mlp(x, name, inner, residual)

    @property
    def epsilon(self) -> float:
        return self.config.norm_eps

    @property
    def function(self) -> Activation:
        return "silu"


class Lfm2Moe(Lfm2):
    settings = Lfm2MoeConfig
    config: Lfm2MoeConfig

    def feed_forward(self, x: Operation, layer: int, name: str, residual: Operation | None = None) -> Operation:
        build, config = self.build, self.config
        if layer < config.num_dense_layers:
            return self.mlp(x, name, config.intermediate_size, residual)
        count, chosen, inner = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        route = Route(
            router(build, x, f"{name}.gate", count, chosen),
            chosen,
            "sigmoid",
            normalized=config.norm_topk_prob,
            epsilon=1e-6,
            choice_bias=build.checkpoint.vector(f"{name}.expert_bias", count) if config.use_expert_bias else None,
            scales=np.full(count, config.routed_scaling_factor, np.float32),
        )
        matrices = expert_matrices(build, f"{name}.experts", count, self.width, inner, self.mlp_names)
        return Experts(x, route, *matrices, residual=residual)
