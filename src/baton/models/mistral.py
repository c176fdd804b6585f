"""Mistral: Llama with a sliding window."""

from baton.models.llama import Decoder, DecoderConfig
from baton.models.settings import Count


class MistralConfig(DecoderConfig, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096


class Mistral(Decoder):
    settings = MistralConfig
    config: MistralConfig

    def window_of(self, layer: int) -> int | None:
        return self.config.sliding_window
