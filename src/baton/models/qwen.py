"""Qwen2 is Llama with biased queries, keys and values. Qwen3 normalizes each query and key head instead."""

from collections.abc import Collection
from typing import Literal

from baton.backends.network import Network
from baton.models import llama
from baton.models.builder import Builder
from baton.models.settings import Count


class Qwen2Config(llama.Config, kw_only=True):
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window and (self.sliding_window or 0) > 0 else None

    @property
    def full_layers(self) -> Collection[int]:
        if self.layer_types is None:
            return range(self.max_window_layers)
        return {index for index, kind in enumerate(self.layer_types) if kind == "full_attention"}


class Qwen3Config(Qwen2Config, kw_only=True):
    head_dim: Count | None = 128


def load_qwen2(build: Builder) -> Network:
    config = build.checkpoint.settings(Qwen2Config)
    return llama.load_decoder(build, config, window=config.window, full_layers=config.full_layers, qkv_bias=True)


def load_qwen3(build: Builder) -> Network:
    config = build.checkpoint.settings(Qwen3Config)
    return llama.load_decoder(build, config, window=config.window, full_layers=config.full_layers, head_norms=True)
