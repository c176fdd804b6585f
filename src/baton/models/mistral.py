"""Mistral: Llama with a sliding window."""

from baton.backends.ops import Loader, Network
from baton.checkpoints.checkpoint import Checkpoint
from baton.models import llama
from baton.models.settings import Count


class Config(llama.Config, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096


def load(checkpoint: Checkpoint, loader: Loader) -> Network:
    config = checkpoint.settings(Config)
    return llama.load_decoder(checkpoint, loader, config, window=config.sliding_window)
