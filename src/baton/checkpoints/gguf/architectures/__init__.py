"""What each value of `general.architecture` amounts to in transformers' terms: one short file a family."""

from collections.abc import Callable

from baton.checkpoints.gguf.architectures import gpt2, llama
from baton.checkpoints.gguf.architectures.common import Translation
from baton.checkpoints.gguf.header import Header
from baton.request.errors import SetupError

_ARCHITECTURES: dict[str, Callable[[Header], Translation]] = {
    "gpt2": gpt2.translate,
    "llama": llama.translate_llama,  # Mistral files call themselves llama too
    "qwen2": llama.translate_qwen2,
    "qwen3": llama.translate_qwen3,
}


def translate(header: Header) -> Translation:
    name = header.metadata.get("general.architecture")
    if header.metadata.get("general.type") == "adapter":
        raise SetupError(f"{header.path} is an adapter, not a model")
    if not isinstance(name, str) or name not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise SetupError(f"{header.path} has the unsupported architecture {name!r:.80}; known: {known}")
    return _ARCHITECTURES[name](header)
