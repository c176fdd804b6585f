"""One short file an architecture. Each has a `load` that names the weights and chains the backend's operations."""

from collections.abc import Callable

from baton.backends.ops import Loader, Network
from baton.checkpoints.checkpoint import Checkpoint
from baton.models import gpt2, llama, mistral, qwen
from baton.request.errors import SetupError

__all__ = ["load_network"]

_ARCHITECTURES: dict[str, Callable[[Checkpoint, Loader], Network]] = {
    "GPT2LMHeadModel": gpt2.load,
    "LlamaForCausalLM": llama.load,
    "MistralForCausalLM": mistral.load,
    "Qwen2ForCausalLM": qwen.load_qwen2,
    "Qwen3ForCausalLM": qwen.load_qwen3,
}


def load_network(checkpoint: Checkpoint, loader: Loader) -> Network:
    load = _ARCHITECTURES[_architecture(checkpoint)]
    with checkpoint.progress():
        return load(checkpoint, loader)


def _architecture(checkpoint: Checkpoint) -> str:
    """Configs without `architectures` have `model_type`, which is the class name's first word."""
    listed = checkpoint.config.get("architectures")
    name = str(listed[0] if isinstance(listed, list) and listed else checkpoint.config.get("model_type"))
    for known in _ARCHITECTURES:
        if name.lower() in (known.lower(), known.removesuffix("ForCausalLM").removesuffix("LMHeadModel").lower()):
            return known
    raise SetupError(f"{checkpoint.name} has the unsupported architecture {name!r}; known: {', '.join(_ARCHITECTURES)}")
