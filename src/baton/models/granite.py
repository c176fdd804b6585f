"""Granite: Llama with multipliers for its embeddings, attention scores, sublayers and logits.

The Granite 4 models that have only attention are the same, but are saved under the type and names of their hybrid kin.
"""

from dataclasses import replace

from baton.backends.ops import Activate, Add, Attend, Operation, Rope
from baton.checkpoints.checkpoint import Checkpoint
from baton.models.builder import scaled
from baton.models.llama import Decoder, DecoderConfig
from baton.models.settings import Count, Positive
from baton.request.errors import SetupError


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


class Granite4Config(GraniteConfig, kw_only=True):
    shared_intermediate_size: Count = 1024
    num_local_experts: int = 8
    position_embedding_type: str | None = None
    layer_types: list[str] | None = None  # without it, every layer is Mamba


class Granite4(Granite):
    settings = Granite4Config
    config: Granite4Config

    def rope_of(self, layer: int) -> Rope | None:
        return super().rope_of(layer) if self.config.position_embedding_type == "rope" else None

    def feed_forward(self, x: Operation, layer: int, name: str, residual: Operation | None = None) -> Operation:
        name = f"{name.removesuffix('mlp')}shared_mlp"
        y = self.build.linear(x, f"{name}.input_linear", 2 * self.config.shared_intermediate_size)
        return self.build.linear(Activate(y, self.function, gated=True), f"{name}.output_linear", self.width)


def refuse_hybrids(checkpoint: Checkpoint) -> None:
    config = checkpoint.settings(Granite4Config)
    if config.num_local_experts or set(config.layer_types or ["mamba"]) - {"attention", "full_attention"}:
        raise SetupError(f"{checkpoint.name} is a Granite 4 with Mamba layers or experts, which is not supported")
