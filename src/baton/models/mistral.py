"""Mistral: Llama with a sliding window."""

from baton.backends.network import Network
from baton.models import llama
from baton.models.builder import Builder
from baton.models.settings import Count


class Config(llama.Config, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096


def load(build: Builder) -> Network:
    config = build.checkpoint.settings(Config)
    return llama.load_decoder(build, config, window=config.sliding_window)
