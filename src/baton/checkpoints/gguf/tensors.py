"""A GGUF file's tensors. Floats, Q8_0 and Q4_0 keep their values, and every other type becomes Q8_0."""

import logging
from functools import partial
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from baton.checkpoints.gguf.header import Entry, Header
from baton.checkpoints.stored import BFLOAT16, Stored, map_array
from baton.checkpoints.weights import Quantized, Weight
from baton.request.errors import SetupError

log = logging.getLogger(__name__)

_FLOATS = {Type.BF16: BFLOAT16, Type.F16: np.dtype(np.float16), Type.F32: np.dtype(np.float32)}
_KEPT = {*_FLOATS, Type.Q8_0, Type.Q4_0}
_BLOCK = 32  # a block of Q8_0 or Q4_0 is a float16 scale and then this many values
_ROWS_AT_ONCE = 256

# What is not listed, such as rope_freqs, keeps its name.
_DECODER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_GPT2_NAMES = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "output": "lm_head",
    "blk": "h",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}


def tensors_of(header: Header, config: dict[str, Any]) -> dict[str, Stored]:
    architecture = header.metadata["general.architecture"]
    names = _GPT2_NAMES if architecture == "gpt2" else _DECODER_NAMES
    if converted := sorted({entry.type.name for entry in header.tensors.values() if entry.type not in _KEPT}):
        log.warning("%s: tensors of type %s are converted to Q8_0", header.path.name, ", ".join(converted))
    tensors = {}
    for name, entry in header.tensors.items():
        words = name.split(".")
        paired = architecture == "llama" and ("attn_q" in words or "attn_k" in words)
        decode = partial(_decode, f"{header.path}: {name}", entry, config["head_dim"] if paired else None)
        stored = Stored(entry.shape, f"gguf {entry.type.name}", partial(_rows, header, entry), decode, True)
        tensors[".".join(names.get(word, word) for word in words)] = stored
    return tensors


def _rows(header: Header, entry: Entry) -> list[NDArray[Any]]:
    shape = (*entry.shape[:-1], -1)
    return [map_array(header.path, header.data_start + entry.offset, np.dtype(np.uint8), (entry.size,)).reshape(shape)]


def _decode(name: str, entry: Entry, paired_head: int | None, data: NDArray[Any]) -> Weight:
    if entry.type in _FLOATS:
        data = data.view(_FLOATS[entry.type])
    elif data.ndim != 2:
        raise SetupError(f"{name} is no matrix, so it cannot be {entry.type.name}")
    if paired_head:  # Llama files order a head's rows for turning neighbours; we turn its halves
        data = data.reshape(-1, paired_head // 2, 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
    if entry.type in _FLOATS:
        return data
    if entry.type == Type.Q4_0:
        return _blocks(4, data)
    return _blocks(8, data if entry.type == Type.Q8_0 else _to_q8_0(name, entry, data))


def _blocks(bits: int, rows: NDArray[np.uint8]) -> Quantized:
    blocks = rows.reshape(len(rows), -1, 2 + _BLOCK * bits // 8)
    scales, packed = blocks[..., :2].view(np.float16)[..., 0].copy(), blocks[..., 2:]
    values = np.empty((*scales.shape, _BLOCK), np.uint8)
    if bits == 8:
        np.bitwise_xor(packed, 128, out=values)  # from signed
    else:
        np.bitwise_and(packed, 15, out=values[..., : _BLOCK // 2])
        np.right_shift(packed, 4, out=values[..., _BLOCK // 2 :])
    groups = np.arange(scales.shape[1], dtype=np.int32).repeat(_BLOCK)
    return Quantized(bits, values.reshape(len(rows), -1), scales, np.full_like(scales, 2 ** (bits - 1)), groups)


def _to_q8_0(name: str, entry: Entry, rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
    try:
        converted = np.empty(gguf.quant_shape_to_byte_shape(entry.shape, Type.Q8_0), np.uint8)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            converted[some] = gguf.quantize(gguf.dequantize(rows[some], entry.type), Type.Q8_0)
    except (NotImplementedError, ValueError):
        raise SetupError(f"{name} has the unsupported quantization {entry.type.name}") from None
    return converted
