"""Phi-3 and Phi-4: Llama with its layers fused in the checkpoint, and with LongRoPE over all or part of a head."""

from typing import Any

from baton.backends.ops import Activate, Operation
from baton.models.mistral import Mistral, MistralConfig
from baton.models.settings import Count, Positive


class Phi3Config(MistralConfig, kw_only=True):
    num_key_value_heads: Count | None = None
    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count | None = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None

    def rope_settings(self) -> dict[str, Any]:
        settings = super().rope_settings()
        is_older_name = settings.get("rope_type", settings.get("type")) in ("su", "yarn")
        return settings | {"rope_type": "longrope"} if is_older_name else settings


class Phi3(Mistral):
    settings = Phi3Config
    partial_rope = True

    def qkv(self, x: Operation, name: str) -> Operation:
        return self.build.linear(x, f"{name}.qkv_proj", (self.heads + 2 * self.kv_heads) * self.head_size)

    def feed_forward(self, x: Operation, layer: int, name: str, residual: Operation | None = None) -> Operation:
        y = self.build.linear(x, f"{name}.gate_up_proj", 2 * self.config.intermediate_size)
        return self.build.linear(
            Activate(y, self.function, gated=True), f"{name}.down_proj", self.width, False, residual
        )
