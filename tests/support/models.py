"""Models for tests: tiny random Llamas, written in a tenth of a second without torch, and the real default one."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS_ID = 2
TOKENS = 500  # the tokenizer's size; the output layer is padded beyond it
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": EOS_ID,
}
_TRAINING_TEXT = """
The user asks a question, and the assistant answers it. A system message comes first. Hello world!
Once upon a time there was a little model that counted from 1 to 10: one, two, three, four, five and so on.
What is the weather in Paris today? The capital of France is Paris. Tell me a story about the quick brown fox,
which jumps over the lazy dog. Write a short poem, explain why the sky is blue, or translate this into German.
{"name": "get_weather", "arguments": {"city": "Paris", "days": [1, 2]}, "ok": true, "error": null, "more": false}
def main(): return "yes" if value else "no"  # café, naïve, 你好, привет, 🙂
"""


@cache
def tiny_llama(seed: int = 0) -> str:
    """A folder that this process's tests share: do not change it. Seeds differ in their weights alone."""
    parent = tempfile.mkdtemp(prefix="baton-test-")
    atexit.register(shutil.rmtree, parent, ignore_errors=True)
    return write_tiny_llama(Path(parent) / "tiny-llama", seed)


def write_tiny_llama(folder: Path, seed: int = 0, **config: Any) -> str:
    """`config` overrides entries of TINY_CONFIG."""
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG | config))
    save_file(tiny_llama_arrays(seed, **config), folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def tiny_llama_arrays(seed: int = 0, **config: Any) -> dict[str, np.ndarray]:
    """The state_dict, in bfloat16. Its scale makes every token depend on the whole context."""
    config = TINY_CONFIG | config
    random = np.random.default_rng(seed)
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"model.embed_tokens": (vocab, width), "model.norm": (width,)}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (vocab, width)

    def draw(shape: tuple[int, ...]) -> np.ndarray:
        noise = random.standard_normal(shape, np.float32)
        return (1 + 0.1 * noise if len(shape) == 1 else 1.5 * noise / shape[1] ** 0.5).astype(ml_dtypes.bfloat16)

    return {f"{name}.weight": draw(shape) for name, shape in shapes.items()}


def write_shards(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    """Replaces the folder's weights with two shards and their index."""
    (folder / "model.safetensors").unlink(missing_ok=True)
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(arrays)}
    for shard in set(shards.values()):
        save_file({name: array for name, array in arrays.items() if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def write_tokenizer(folder: Path) -> None:
    """Byte-level BPE, so it encodes any text, with a ChatML template."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(_tokenizer_json(), encoding="utf-8")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@cache
def _tokenizer_json() -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TRAINING_TEXT], trainer)
    assert tokenizer.get_vocab_size() == TOKENS
    return tokenizer.to_str()
