"""One short file an architecture. Each has a `load` that names the weights and chains the backend's operations."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

from baton.backends.network import Loader, Network
from baton.checkpoints.checkpoint import Checkpoint
from baton.models import (
    bert,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    ministral3,
    mistral,
    phi3,
    qwen,
    qwen3_5,
    qwen3_moe,
    qwen3_retrieval,
    smollm3,
)
from baton.models.builder import Builder
from baton.request.errors import SetupError

__all__ = ["check_architecture", "load_network", "source_hash"]

_FAMILIES: dict[str, Callable[[Builder], Network]] = {  # by model_type
    "bert": bert.load,
    "roberta": bert.load,
    "xlm-roberta": bert.load,
    "gemma3": gemma3.Gemma3.load,
    "gemma4": gemma4.Gemma4.load,
    "gemma4_unified": gemma4.Gemma4Unified.load,
    "gpt2": gpt2.load,
    "gpt_oss": gpt_oss.GptOss.load,
    "granite": granite.Granite.load,
    "granitemoehybrid": granite.Granite4.load,
    "lfm2": lfm2.Lfm2.load,
    "lfm2_moe": lfm2.Lfm2Moe.load,
    "llama": llama.Decoder.load,
    "ministral3": ministral3.Ministral3.load,
    "mistral": mistral.Mistral.load,
    "phi3": phi3.Phi3.load,
    "qwen2": qwen.Qwen2.load,
    "qwen3": qwen3_retrieval.load,
    "qwen3_5": qwen3_5.Qwen35.load,
    "qwen3_5_moe": qwen3_5.Qwen35Moe.load,
    "qwen3_moe": qwen3_moe.Qwen3Moe.load,
    "smollm3": smollm3.SmolLm3.load,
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
    family = family.removesuffix("_text")  # the text model of a multimodal one
    heads = "ForCausalLM|ForConditionalGeneration|Model"
    if _FAMILIES.get(family) in (bert.load, qwen3_retrieval.load):
        heads += "|ForMaskedLM|ForSequenceClassification"
    if family not in _FAMILIES or not re.fullmatch(rf"|\w+({heads})", name):
        found, known = f"{name} of the model_type {family!r}".lstrip(), ", ".join(_FAMILIES)
        raise SetupError(f"{checkpoint.name} has an unsupported architecture {found}; known types: {known}")
    if family == "granitemoehybrid":
        granite.refuse_hybrids(checkpoint)
    return family
