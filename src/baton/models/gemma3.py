"""Gemma 3: norms before and after each sublayer, and short windows in most layers, which have a RoPE of their own."""

import math
from dataclasses import replace
from typing import Any

from baton.backends.network import Network
from baton.backends.ops import Activation, Add, Attend, Operation, Rope
from baton.checkpoints.json_files import parse
from baton.models.builder import Builder, scaled
from baton.models.exact_math import inverse_root
from baton.models.llama import Decoder, DecoderConfig
from baton.models.rope import load_rope, merged
from baton.models.settings import Count, Positive, WindowTypes, activation, layer_type


class GemmaConfig(DecoderConfig, kw_only=True):
    """A multimodal model's config leaves out all that has its default."""

    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    sliding_window: Count | None = 4096
    sliding_window_pattern: Count = 6
    layer_types: WindowTypes | None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | str | None = None


class Gemma3Config(GemmaConfig, kw_only=True):
    vocab_size: Count = 262208
    num_hidden_layers: Count = 26
    query_pre_attn_scalar: Positive = 256
    rope_local_base_freq: float = 10000.0


class Gemma(Decoder):
    """What Gemma 3 and Gemma 4 share."""

    config: GemmaConfig

    def __init__(self, build: Builder) -> None:
        super().__init__(build)
        if self.config.use_bidirectional_attention in (True, "all"):
            raise self.refusal("use_bidirectional_attention makes it an encoder, which is not supported in this family")
        self._ropes: dict[tuple[str, int], Rope] = {}

    def network(self) -> Network:
        return replace(super().network(), soft_cap=self.config.final_logit_softcapping)

    def begin(self, embeddings: Operation) -> Operation:
        return scaled(embeddings, math.sqrt(self.width))

    def block(self, x: Operation, layer: int, name: str) -> Operation:
        y = self.attention(self.norm(x, f"{name}.input_layernorm"), layer, f"{name}.self_attn")
        x = Add(x, self.norm(y, f"{name}.post_attention_layernorm"))
        return Add(x, self.norm(self.second_half(x, layer, name), f"{name}.post_feedforward_layernorm"))

    def second_half(self, x: Operation, layer: int, name: str) -> Operation:
        return self.feed_forward(self.norm(x, f"{name}.pre_feedforward_layernorm"), layer, f"{name}.mlp")

    def type_of(self, layer: int) -> str:
        return layer_type(self.config.layer_types, layer, "sliding_attention", self.config.sliding_window_pattern)

    def window_of(self, layer: int) -> int | None:
        return self.config.sliding_window if self.type_of(layer) == "sliding_attention" else None

    def rope_for(self, kind: str, size: int, *defaults: dict[str, Any] | None) -> Rope:
        """For one type of layer and one size of head."""
        if (kind, size) not in self._ropes:
            given = (self.config.rope_parameters or {}).get(kind) or {}
            settings = merged(
                *defaults, parse(given, dict[str, Any], f"rope_parameters of {self.build.checkpoint.name}")
            )
            self._ropes[kind, size], reach = load_rope(self.build, settings, size, self.config.max_position_embeddings)
            self.context = max(self.context, reach)
        return self._ropes[kind, size]

    @property
    def function(self) -> Activation:
        return activation(self.config.hidden_activation)


class Gemma3(Gemma):
    settings = Gemma3Config
    config: Gemma3Config
    head_norms = ("q_norm", "k_norm")
    norms_add_one = True

    def attend(self, qkv: Operation, layer: int, name: str) -> Attend:
        """The config has an attn_logit_softcapping, but transformers applies none."""
        return replace(super().attend(qkv, layer, name), scale=inverse_root(self.config.query_pre_attn_scalar))

    def rope_of(self, layer: int) -> Rope:
        config, kind = self.config, self.type_of(layer)
        if kind == "sliding_attention":
            return self.rope_for(kind, self.head_size, {"rope_theta": config.rope_local_base_freq})
        return self.rope_for(kind, self.head_size, {"rope_theta": config.rope_theta or 1e6}, config.rope_scaling)
