"""Logits from a Baton backend and from transformers, and the distance between them."""

import copy
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np

from baton.backends import create_backend
from baton.backends.base import Backend, Executor
from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.step import Span
from baton.checkpoints import open_checkpoint
from baton.models import load_network

BACKENDS = ["cpu", "torch"]
PAGES = 64
TORCH_DEVICE = os.environ.get("BATON_TEST_DEVICE", "cpu")  # "cuda" runs the torch backend's tests on a card


def backend_on_cpu(name: str, quantize: str = "none") -> Backend:
    """One thread: on a busy machine, PyTorch's threads spend their time waiting for each other."""
    return create_backend(name, quantize, TORCH_DEVICE if name == "torch" else "cpu", threads=1)


def executor_for(model: str | Path, backend: Backend) -> Executor:
    network = load_network(open_checkpoint(str(model)), backend)
    return backend.executor(network, backend.cache(network.cache_shape, PAGES, 2), network.vocab_size)


def baton_logits(model: str | Path, tokens: list[int], backend: Backend) -> np.ndarray:
    """A row for each token: two chunks of prefill and then two decode steps, on pages in reverse order."""
    executor = executor_for(model, backend)
    pages = list(range(-(-len(tokens) // PAGE_TOKENS)))[::-1]
    cuts = [0, len(tokens) // 3, len(tokens) - 2, len(tokens) - 1, len(tokens)]
    spans = [Span(tokens[start:end], start, pages, end - start, state=1) for start, end in itertools.pairwise(cuts)]
    return np.concatenate([executor.logits([span]) for span in spans])


def transformers_logits(model: str | Path, tokens: list[int]) -> np.ndarray:
    import torch
    from transformers import AutoConfig

    torch.set_num_threads(1)
    reference = _auto_class(AutoConfig.from_pretrained(model)).from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return reference(torch.tensor([tokens])).logits[0].numpy()


def save_random_model(folder: Path, model_type: str, dtype: str = "float32", **config: Any) -> Path:
    """Built and saved by transformers. Norms and biases are random too, or leaving one out would not show."""
    import torch
    from transformers import AutoConfig

    torch.manual_seed(0)
    ids = {} if "text_config" in config else {"bos_token_id": 1, "eos_token_id": 2}
    settings = AutoConfig.for_model(model_type, **copy.deepcopy(ids | config))
    model = _auto_class(settings).from_config(settings)
    for name, values in model.state_dict().items():
        if name.endswith("A_log"):  # from heads that forget at once to heads that keep the whole text
            torch.nn.init.uniform_(values, -5, 2)
        elif values.ndim > 1 and not name.endswith("bias"):
            torch.nn.init.normal_(values, std=1.5 / values.shape[-1] ** 0.5)
        elif values.is_floating_point():
            centre = 0.0 if name.endswith("bias") or not values.any() else 1.0  # some norms multiply by 1 + weight
            if model_type.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
                centre = 0.25  # they stand in for the scale that its attention lacks
            torch.nn.init.normal_(values, mean=centre, std=0.2)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def _auto_class(config: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


def random_tokens(count: int, vocab_size: int = 256, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(vocab_size, size=count).tolist()


def divergence(expected: np.ndarray, actual: np.ndarray) -> float:
    """The mean KL divergence of the rows' distributions."""
    assert expected.shape == actual.shape
    p, q = log_softmax(expected), log_softmax(actual)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def divergence_limit(backend: str, eight_bit_activations: bool) -> float:
    """For the same weights. The CPU rounds activations to 8 bits for most quantized ones, which costs up to 0.001."""
    return 3e-3 if backend == "cpu" and eight_bit_activations else 1e-4


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
