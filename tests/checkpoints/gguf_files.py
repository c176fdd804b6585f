"""Writes a transformers folder as a GGUF file, taking names, layouts and quantizers from the gguf package."""

import json
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}


def write_gguf(
    folder: Path, path: Path, kind: Type = Type.F32, extra=lambda writer: None, tensors_a_part=0, fuse_qkv=False
) -> dict[str, np.ndarray]:
    """Returns the state_dict that the file amounts to."""
    config = json.loads((folder / "config.json").read_text())
    family = config["model_type"]
    writer = gguf.GGUFWriter(path, family, split_max_tensors=tensors_a_part)
    add_sizes(writer, config)
    add_vocabulary(writer, folder)
    extra(writer)
    names = gguf.get_tensor_name_map(ARCHITECTURES[family], 2)
    rounded, written = {}, {}
    for name, values in load_file(folder / "model.safetensors").items():
        flipped = family == "gpt2" and ".h." in name
        stored_as = kind if values.ndim == 2 else Type.F32
        data = gguf.quantize(np.ascontiguousarray(values.T if flipped else values, np.float32), stored_as)
        values = gguf.dequantize(data, stored_as)
        rounded[name] = np.ascontiguousarray(values.T if flipped else values)
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            size = config["hidden_size"] // config["num_attention_heads"]
            data = data[[row - row % size + row % size // 2 + row % 2 * size // 2 for row in range(len(data))]]
        written[names.get_name(name, try_suffixes=(".weight", ".bias"))] = data, stored_as
    for name in [name for name in written if ".attn_q." in name and fuse_qkv]:
        pieces = [written.pop(name.replace("attn_q", f"attn_{letter}")) for letter in "qkv"]
        written[name.replace("attn_q", "attn_qkv")] = np.concatenate([data for data, _ in pieces]), pieces[0][1]
    for name, (data, stored_as) in written.items():
        writer.add_tensor(name, data, raw_dtype=stored_as)
    finish(writer)
    return rounded


def add_sizes(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_block_count(config.get("n_layer") or config["num_hidden_layers"])
    writer.add_context_length(config.get("n_positions") or config["max_position_embeddings"])
    writer.add_embedding_length(config.get("n_embd") or config["hidden_size"])
    writer.add_feed_forward_length(config.get("n_inner") or config["intermediate_size"])
    writer.add_head_count(config.get("n_head") or config["num_attention_heads"])
    if config["model_type"] != "gpt2":
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    if config["model_type"] == "qwen3":
        writer.add_key_length(config["head_dim"])


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, pre: str = "gpt-2", padding: int = 0) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    types = [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens + [f"[PAD{index}]" for index in range(padding)])
    writer.add_token_types(types + [gguf.TokenType.UNUSED] * padding)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
