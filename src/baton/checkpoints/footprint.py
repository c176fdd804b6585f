"""What a checkpoint's weights become in memory: how large, and whether as they are stored."""

import math
from collections.abc import Collection

from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.stored import Stored
from baton.checkpoints.weights import NATIVE_TYPES
from baton.request.errors import OutOfMemory

_BITS = {"int8": 8.5, "int4": 5.0}  # a weight, with its group's scale and zero point
_Q4_K_M_BITS = 5.0  # what such files come to, on the whole
_TABLES = ("embed_tokens.weight", "lm_head.weight", "wte.weight", "word_embeddings.weight")  # never below 8 bits
_FLOATS = {"bfloat16", "float16", "float32", "gguf BF16", "gguf F16", "gguf F32"}
# An engine's buffers, the tokenizer and the smallest KV pool that is of use.
_ROOM_TO_RUN = 200_000_000


def describe_weights(checkpoint: Checkpoint, quantize: str, kept: Collection[str] = NATIVE_TYPES) -> str:
    """For people. `kept` names the block types that the backend runs as they are."""
    tensors = checkpoint.tensors.values()
    changes = [f"quantized to {quantize}"] if quantize in _BITS and any(map(_is_float_matrix, tensors)) else []
    if widened := sorted({stored.block_type for stored in tensors} - {"", *kept}):
        changes.append(f"{', '.join(widened)} widened to Q8_0")
    return "; ".join(changes) or "as stored"


def weight_bytes(checkpoint: Checkpoint, quantize: str, kept: Collection[str] = NATIVE_TYPES) -> int:
    def size(name: str, stored: Stored) -> float:
        if quantize in _BITS and _is_float_matrix(stored):
            return math.prod(stored.shape) * _BITS["int8" if name.endswith(_TABLES) else quantize] / 8
        return stored.size if stored.block_type in ("", *kept) else math.prod(stored.shape) * _BITS["int8"] / 8

    return int(sum(size(name, stored) for name, stored in checkpoint.tensors.items()))


def require_memory(checkpoint: Checkpoint, quantize: str, free: int, kept: Collection[str] = NATIVE_TYPES) -> None:
    """Refuses before anything is loaded, and says what would fit in `free` bytes."""
    need = weight_bytes(checkpoint, quantize, kept) + _ROOM_TO_RUN
    if need <= free:
        return
    count = sum(math.prod(stored.shape) for stored in checkpoint.tensors.values())
    others = {f"--quantize {name}": weight_bytes(checkpoint, name, kept) for name in _BITS}
    if "Q4_K" in kept:
        others["its Q4_K_M file"] = int(count * _Q4_K_M_BITS / 8)
    fitting = [
        f"{way} ({_gigabytes(size + _ROOM_TO_RUN)})" for way, size in others.items() if size + _ROOM_TO_RUN <= free
    ]
    billions = (free - _ROOM_TO_RUN) * 8 / _Q4_K_M_BITS / 1e9
    if fitting:
        advice = f"It would fit with {' or '.join(fitting)}"
    elif billions >= 0.1:
        advice = f"A model of up to {math.floor(billions * 10) / 10} billion parameters would fit at 4 bits"
    else:
        advice = "No model would fit: free some memory, or raise the limit"
    raise OutOfMemory(f"{checkpoint.name} needs {_gigabytes(need)} of memory, and {_gigabytes(free)} is free. {advice}")


def _is_float_matrix(stored: Stored) -> bool:
    return stored.format in _FLOATS and len(stored.shape) > 1


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
