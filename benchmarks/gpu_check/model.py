"""A random model in the shape of Llama 3 8B, or a tiny one for a rehearsal. It loads in seconds, from no file."""

import copy
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

import numpy as np
import torch

from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.network import Network
from baton.backends.torch import TorchBackend
from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.stored import BFLOAT16, Stored
from baton.models import load_network


@dataclass(frozen=True)
class ModelShape:
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocab: int
    layers: int
    short: int  # these two are contexts, in tokens
    long: int
    streams: tuple[int, ...]
    repeats: int
    compared: int  # rows at the end of a text

    def config(self, layers: int) -> dict:
        return {
            "model_type": "llama",
            "vocab_size": self.vocab,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_hidden_layers": layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": 32768,
            "rms_norm_eps": 1e-5,
            "rope_theta": 5e5,
            "tie_word_embeddings": False,
        }

    def tensors(self, layers: int) -> dict[str, tuple[int, ...]]:
        width, inner = self.width, self.inner
        block = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        block |= {f"self_attn.{name}_proj": (width if name in "qo" else self.kv_width, width) for name in "qkvo"}
        block |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
        shapes = {f"model.layers.{layer}.{name}": each for layer in range(layers) for name, each in block.items()}
        shapes |= {"model.embed_tokens": (self.vocab, width), "model.norm": (width,), "lm_head": (self.vocab, width)}
        return {f"{name}.weight": each for name, each in shapes.items()}

    @property
    def kv_width(self) -> int:
        return self.width // self.heads * self.kv_heads

    @property
    def layer_weights(self) -> int:
        return self.layers * self.width * (2 * self.width + 2 * self.kv_width + 3 * self.inner)


LLAMA_8B = ModelShape(4096, 14336, 32, 8, 128256, 32, 1000, 32000, streams=(1, 32, 256), repeats=20, compared=24)
TINY = ModelShape(64, 128, 2, 1, 256, 2, 20, 150, streams=(1, 4, 20), repeats=1, compared=3)


def open_device(device: str, quantize: str = "none") -> tuple[TorchBackend, ModelShape]:
    backend = TorchBackend(quantize, device, threads=1 if device == "cpu" else None)
    if backend.on_gpu:
        torch.cuda.set_device(backend.device)
    return backend, LLAMA_8B if backend.on_gpu else TINY


def describe_machine(device: str) -> Iterator[dict]:
    backend, _ = open_device(device)
    libraries = {name: version(name) for name in ("torch", "triton", "transformers", "numpy")}
    yield {"name": backend.description, "python": platform.python_version(), **libraries}
    yield {"name": "memory", "gigabytes_for_use": backend.kv_bytes_available() / 1e9}


@cache
def random_weight(kind: str, shape: tuple[int, ...], device: torch.device) -> np.ndarray:
    """All layers have the same ones."""
    noise = torch.randn(shape, generator=torch.Generator(device).manual_seed(sum(kind.encode())), device=device)
    values = (1 + 0.1 * noise if len(shape) == 1 else noise.div_(shape[1] ** 0.5)).bfloat16()
    return values.view(torch.int16).cpu().numpy().view(BFLOAT16)


def random_weights(shape: ModelShape, layers: int, device: torch.device) -> dict[str, np.ndarray]:
    return {name: random_weight(name.split(".")[-2], each, device) for name, each in shape.tensors(layers).items()}


class _Repeater:
    """A loader that uploads the first layer, and copies it on the device for the others."""

    def __init__(self, backend: TorchBackend) -> None:
        self._backend, self._first, self.table = backend, {}, backend.table

    def matrix(self, parts, bias=None):
        if (key := tuple(part.shape for part in parts)) in self._first:
            return copy.deepcopy(self._first[key])
        return self._first.setdefault(key, self._backend.matrix(parts, bias))


def random_network(backend: TorchBackend, shape: ModelShape, layers: int) -> Network:
    tensors = {name: Stored.of(each) for name, each in random_weights(shape, layers, backend.device).items()}
    return load_network(Checkpoint("random", shape.config(layers), tensors, dict), _Repeater(backend))


def pages_of(tokens: int, first: int = 0) -> list[int]:
    return list(range(first, first - (-tokens // PAGE_TOKENS)))
