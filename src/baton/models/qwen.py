"""Qwen2 is Llama with biased queries, keys and values. Qwen3 normalizes each query and key head instead."""

from typing import Annotated

from msgspec import Meta

from baton.models.llama import Decoder, DecoderConfig
from baton.models.settings import Count, WindowTypes


class Qwen2Config(DecoderConfig, kw_only=True):
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: Annotated[int, Meta(lt=1 << 31)] | None = 4096
    max_window_layers: int = 28
    layer_types: WindowTypes | None = None

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window and (self.sliding_window or 0) > 0 else None


class Qwen3Config(Qwen2Config, kw_only=True):
    head_dim: Count | None = 128


class Qwen2(Decoder):
    settings = Qwen2Config
    config: Qwen2Config
    qkv_bias = True

    def window_of(self, layer: int) -> int | None:
        types = self.config.layer_types
        is_full = (
            layer < self.config.max_window_layers if types is None else "full_attention" in types[layer : layer + 1]
        )
        return None if is_full else self.config.window


class Qwen3(Qwen2):
    settings = Qwen3Config
    qkv_bias = False
    head_norms = ("q_norm", "k_norm")
