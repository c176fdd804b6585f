"""Gemma 4: heads that differ by layer, keys and values that layers share, an embedding for each layer, and experts."""

import math
from typing import Any

import numpy as np
from msgspec import Struct

from baton.backends.ops import Activate, Add, Attend, Embed, Experts, Multiply, Norm, Operation, Route, Scale, Slice
from baton.models.builder import Builder, scaled
from baton.models.exact_math import inverse_root
from baton.models.experts import expert_matrices, router
from baton.models.gemma3 import Gemma, GemmaConfig
from baton.models.settings import Count, Size

_ROPES: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _Heads(Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(GemmaConfig, kw_only=True):
    vocab_size: Count = 262144
    num_hidden_layers: Count = 30
    sliding_window: Count | None = 512
    per_layer_config: dict[str, _Heads] | None = None  # by the number of the layer
    global_head_dim: Count = 512  # these two are the older spelling of `per_layer_config`
    num_global_key_value_heads: Count | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Size = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Size = 262144
    hidden_size_per_layer_input: Size | None = 256
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None


class Gemma4UnifiedConfig(Gemma4Config, kw_only=True):
    max_position_embeddings: Count = 262144
    sliding_window: Count | None = 1024
    hidden_size_per_layer_input: Size | None = 0


class Gemma4(Gemma):
    settings = Gemma4Config
    config: Gemma4Config

    def __init__(self, build: Builder) -> None:
        super().__init__(build)
        self._first_sharing = self.config.num_hidden_layers - self.config.num_kv_shared_layers
        self._last_to_store: dict[str, Attend] = {}  # by the type of layer
        self._layer_inputs: Operation | None = None

    def begin(self, embeddings: Operation) -> Operation:
        build, config, x = self.build, self.config, super().begin(embeddings)
        if size := config.hidden_size_per_layer_input:
            total = config.num_hidden_layers * size
            own = Embed(build.table("model.embed_tokens_per_layer", config.vocab_size_per_layer_input, total))
            y = scaled(build.linear(x, "model.per_layer_model_projection", total), inverse_root(self.width))
            y = Norm(y, build.vector("model.per_layer_projection_norm", size), self.epsilon)
            self._layer_inputs = scaled(Add(y, scaled(own, math.sqrt(size))), inverse_root(2))
        return x

    def block(self, x: Operation, layer: int, name: str) -> Operation:
        build, x = self.build, super().block(x, layer, name)
        if self._layer_inputs:
            size = self._layer_inputs.width // self.config.num_hidden_layers
            gate = Activate(build.linear(x, f"{name}.per_layer_input_gate", size), self.function)
            y = Multiply(gate, Slice(self._layer_inputs, layer * size, (layer + 1) * size))
            projected = build.linear(y, f"{name}.per_layer_projection", self.width)
            x = Add(x, self.norm(projected, f"{name}.post_per_layer_input_norm"))
        return Scale(x, build.checkpoint.vector(f"{name}.layer_scalar", 1))

    def attention(self, x: Operation, layer: int, name: str, residual: Operation | None = None) -> Operation:
        config, kind, (kv_heads, size) = self.config, self.type_of(layer), self._heads_of(layer)
        shares = self._last_to_store.get(kind) if layer >= self._first_sharing else None
        if layer >= self._first_sharing and not (shares and (shares.kv_heads, shares.head_size) == (kv_heads, size)):
            raise self.refusal(f"layer {layer} shares keys and values, but no earlier layer of its kind has any")
        value_is_key = not shares and config.attention_k_eq_v and kind == "full_attention"
        letters = "q" if shares else "qk" if value_is_key else "qkv"
        parts = [(f"{name}.{letter}_proj", (self.heads if letter == "q" else kv_heads) * size) for letter in letters]
        y = Attend(
            self.build.fused(x, parts, config.attention_bias),
            self.heads,
            kv_heads,
            size,
            scale=1.0,
            rope=self.rope_for(kind, size, None if config.rope_parameters else _ROPES[kind]),
            window=self.window_of(layer),
            query_norm=self.norm_weight(f"{name}.q_norm", size),
            key_norm=None if shares else self.norm_weight(f"{name}.k_norm", size),
            value_norm=None if shares else np.ones(size, np.float32),
            norm_epsilon=self.epsilon,
            value_is_key=value_is_key,
            shares=shares,
        )
        self._last_to_store[kind] = shares or y
        return self.build.linear(y, f"{name}.o_proj", self.width, config.attention_bias, residual)

    def second_half(self, x: Operation, layer: int, name: str) -> Operation:
        config = self.config
        inner = config.intermediate_size * (2 if config.use_double_wide_mlp and layer >= self._first_sharing else 1)
        dense = self.mlp(self.norm(x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp", inner)
        if not config.enable_moe_block:
            return dense
        return Add(
            self.norm(dense, f"{name}.post_feedforward_layernorm_1"),
            self.norm(self._experts(x, name), f"{name}.post_feedforward_layernorm_2"),
        )

    def type_of(self, layer: int) -> str:
        return "full_attention" if layer == self.config.num_hidden_layers - 1 else super().type_of(layer)

    def _experts(self, x: Operation, name: str) -> Operation:
        build, vector = self.build, self.build.checkpoint.vector
        count, chosen, inner = self.config.num_experts, self.config.top_k_experts, self.config.moe_intermediate_size
        if not (count and chosen and inner):
            raise self.refusal("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        y = Norm(x, vector(f"{name}.router.scale", self.width) * np.float32(inverse_root(self.width)), self.epsilon)
        logits = router(build, y, f"{name}.router.proj", count, chosen)
        route = Route(logits, chosen, scales=vector(f"{name}.router.per_expert_scale", count))
        matrices = expert_matrices(build, f"{name}.experts", count, self.width, inner, self.mlp_names)
        return Experts(self.norm(x, f"{name}.pre_feedforward_layernorm_2"), route, *matrices, self.function)

    def _heads_of(self, layer: int) -> tuple[int, int]:
        """The number of KV heads, and their size."""
        config, own = self.config, _Heads()
        if "per_layer_config" in self.build.checkpoint.config:
            listed = (config.per_layer_config or {}).items()  # transformers pads the numbers with zeros
            own = next((each for key, each in listed if key.lstrip("0") == str(layer).lstrip("0")), own)
        elif self.type_of(layer) == "full_attention":
            own = _Heads(config.global_head_dim, config.num_global_key_value_heads if config.attention_k_eq_v else None)
        kv_heads, size = own.num_key_value_heads or self.kv_heads, own.head_dim or self.head_size
        self.check_heads(kv_heads, size)
        return kv_heads, size


class Gemma4Unified(Gemma4):
    settings = Gemma4UnifiedConfig
