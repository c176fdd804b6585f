"""What an engine does only on a GPU, here with a backend that says it is on one."""

import logging

import pytest

from baton.backends.layer_cache import CacheShape, FullKV
from baton.backends.torch import TorchBackend, reference
from baton.backends.torch.self_check import differences
from baton.checkpoints import open_checkpoint
from baton.engine.config import EngineConfig
from baton.engine.model import Weights, describe
from baton.engine.sizing import cache_size
from baton.models import load_network
from tests.backends.torch.device import torch_backend
from tests.models.invented import write_invented
from tests.models.tiny import servable
from tests.support.models import tiny_llama

GB = 10**9
SHAPE_8B = CacheShape((FullKV(8, 128),) * 32)


class Card:
    on_gpu, step_tokens, identity, description = True, 2048, "card", "torch, a card"

    def __init__(self, free=57 * GB, weights=16 * GB):
        self.cpu = TorchBackend(device="cpu", threads=1)
        self.kv_bytes_available, self.weight_bytes = lambda: free, lambda: weights
        self.self_check, self.describe_weights = self.cpu.self_check, self.cpu.describe_weights


@pytest.mark.parametrize(
    ("free", "weights", "context", "shares", "tokens"),
    [
        (57, 16, 8192, 1, 312_800),
        (57, 16, 131072, 1, 312_800),
        (57, 16, 8192, 2, 95_360),
        (57, 16, 512, 1, 256 * 512),
        (17, 16, 8192, 1, 129_696),  # room for an update would leave less than a context
    ],
)
def test_the_pool_takes_the_card_but_for_an_updates_room(free, weights, context, shares, tokens):
    size = cache_size(EngineConfig(model="", memory_shares=shares), Card(free * GB, weights * GB), SHAPE_8B, context)
    assert size.pages * 16 == tokens


@pytest.mark.parametrize("exact", [True, False])
def test_the_engine_says_whether_the_card_is_exact(monkeypatch, caplog, exact):
    def matmul(x, block, bias, out, accumulate, plain=reference.matmul):
        plain(x * (1 + 2**-20) if 16 < len(x) <= 64 and not exact else x, block, bias, out, accumulate)

    monkeypatch.setattr(reference, "matmul", matmul)
    card, checkpoint = Card(), open_checkpoint(tiny_llama())
    with caplog.at_level(logging.WARNING):
        info, _ = describe(EngineConfig(model=""), card, checkpoint, Weights.load(checkpoint, card.cpu), 0)
    assert info.exact == exact
    assert ("not exact on this card (torch, a card): bits differ beside 40 rows" in caplog.text) != exact


@pytest.mark.parametrize("family", ["lfm2", "phi3"])  # a recurrent layer, and a window
def test_the_self_check_passes_with_states(tmp_path, family):
    backend, checkpoint = torch_backend(), open_checkpoint(str(write_invented(tmp_path, servable(family))))
    assert differences(backend, load_network(checkpoint, backend)) == []
