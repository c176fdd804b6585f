"""One short file an architecture. Each has a `load` that names the weights and chains the backend's operations."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

from baton.backends.network import Loader, Network
from baton.checkpoints.checkpoint import Checkpoint
from baton.models import gpt2, llama, mistral, qwen
from baton.models.builder import Builder
from baton.request.errors import SetupError

__all__ = ["check_architecture", "load_network", "source_hash"]

_FAMILIES: dict[str, Callable[[Builder], Network]] = {  # by model_type
    "gpt2": gpt2.load,
    "llama": llama.load,
    "mistral": mistral.load,
    "qwen2": qwen.load_qwen2,
    "qwen3": qwen.load_qwen3,
}


def load_network(checkpoint: Checkpoint, loader: Loader, context: int | None = None) -> Network:
    load = _FAMILIES[_family(checkpoint)]
    with checkpoint.progress():
        return load(Builder(checkpoint, loader, context))


def check_architecture(checkpoint: Checkpoint) -> None:
    """It reads no tensor, so it can refuse a model before its weights are downloaded."""
    _family(checkpoint)


@cache
def source_hash() -> str:
    """Of this package's code, which decides bits as much as a kernel does."""
    sources = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256("".join(sources).encode()).hexdigest()


def _family(checkpoint: Checkpoint) -> str:
    """As in transformers, `model_type` decides. The class in `architectures` says what sits on top of the layers."""
    listed = checkpoint.config.get("architectures")
    name = str(listed[0]) if isinstance(listed, list) and listed else ""
    family = str(checkpoint.config.get("model_type") or re.sub("ForCausalLM|LMHeadModel", "", name)).lower()
    if family not in _FAMILIES or not re.fullmatch(r"|\w+(ForCausalLM|ForConditionalGeneration|Model)", name):
        known = ", ".join(_FAMILIES)
        raise SetupError(f"{checkpoint.name} has the unsupported architecture {name or family!r}; known: {known}")
    return family
