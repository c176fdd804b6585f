"""What each value of `general.architecture` amounts to in transformers' terms: one short file a family."""

from collections.abc import Callable

from baton.checkpoints.gguf.architectures import gemma, gpt2, gpt_oss, lfm2, llama, phi3, qwen
from baton.checkpoints.gguf.architectures.common import Translation
from baton.checkpoints.gguf.header import Header
from baton.request.errors import SetupError

_ARCHITECTURES: dict[str, Callable[[Header], Translation]] = {
    "gemma3": gemma.translate_gemma3,
    "gemma4": gemma.translate_gemma4,
    "gpt-oss": gpt_oss.translate,
    "gpt2": gpt2.translate,
    "granite": llama.translate_granite,
    "lfm2": lfm2.translate_lfm2,
    "lfm2moe": lfm2.translate_lfm2moe,
    "llama": llama.translate_llama,  # Mistral files call themselves llama too
    "mistral3": llama.translate_mistral3,
    "phi3": phi3.translate,
    "qwen2": llama.translate_qwen2,
    "qwen3": llama.translate_qwen3,
    "qwen35": qwen.translate_qwen35,
    "qwen35moe": qwen.translate_qwen35moe,
    "qwen3moe": qwen.translate_qwen3moe,
    "smollm3": llama.translate_smollm3,
}


def translate(header: Header) -> Translation:
    name = header.metadata.get("general.architecture")
    if header.metadata.get("general.type") == "adapter":
        raise SetupError(f"{header.path} is an adapter, not a model")
    if "prism.hadamard.version" in header.metadata:
        raise SetupError(f"{header.path} has weights under a Hadamard transform, which is not supported")
    if not isinstance(name, str) or name not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise SetupError(f"{header.path} has the unsupported architecture {name!r:.80}; known: {known}")
    return _ARCHITECTURES[name](header)
