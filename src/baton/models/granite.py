"""Granite: Llama with multipliers for its embeddings, attention scores, sublayers and logits."""

from dataclasses import replace

from baton.backends.ops import Add, Attend, Operation
from baton.models.builder import scaled
from baton.models.llama import Decoder, DecoderConfig
from baton.models.settings import Positive


class GraniteConfig(DecoderConfig, kw_only=True):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


class Granite(Decoder):
    settings = GraniteConfig
    config: GraniteConfig

    def begin(self, embeddings: Operation) -> Operation:
        return scaled(embeddings, self.config.embedding_multiplier)

    def block(self, x: Operation, layer: int, name: str) -> Operation:
        y = self.attention(self.norm(x, f"{name}.input_layernorm"), layer, f"{name}.self_attn")
        x = Add(x, scaled(y, self.config.residual_multiplier))
        y = self.feed_forward(self.norm(x, f"{name}.post_attention_layernorm"), layer, f"{name}.mlp")
        return Add(x, scaled(y, self.config.residual_multiplier))

    def attend(self, qkv: Operation, layer: int, name: str) -> Attend:
        return replace(super().attend(qkv, layer, name), scale=self.config.attention_multiplier)

    def end(self, x: Operation) -> Operation:
        return scaled(super().end(x), 1 / self.config.logits_scaling)
