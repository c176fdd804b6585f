import contextlib
import json
import random
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from baton.checkpoints import open_checkpoint, read_text_files
from baton.checkpoints.footprint import describe_weights
from baton.checkpoints.locate import locate
from baton.models import load_network
from baton.request.errors import SetupError
from tests.checkpoints.gguf_files import add_vocabulary, finish, write_gguf
from tests.support.logits import (
    BACKENDS,
    backend_on_cpu,
    baton_logits,
    divergence,
    divergence_limit,
    random_tokens,
    save_random_model,
    transformers_logits,
)
from tests.support.models import SMOLLM, tiny_llama, write_tokenizer

DECODER = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
CONFIGS = {
    "llama": DECODER | {"rope_theta": 500.0},
    "qwen2": DECODER | {"tie_word_embeddings": True},
    "qwen3": DECODER | {"head_dim": 64},
    "gpt2": {"vocab_size": 512, "n_embd": 64, "n_inner": 96, "n_head": 2, "n_layer": 2, "n_positions": 64},
}
TEXTS = [
    "<|im_start|>user\nIt's 12345.67, isn't it?  I'LL go.<|im_end|>\n<|endoftext|>",
    "  def f(x):\r\n\treturn x**2  # café, cafe\u0301 \n\n\n 你好 🙂 ½ ٣٤  1",
]


def assert_equals_transformers(folder, kind, extra=lambda writer: None, limit=None):
    write_tokenizer(folder)
    save_file(write_gguf(folder, folder / "model.gguf", kind, extra), folder / "model.safetensors", {"format": "pt"})
    tokens = random_tokens(40)
    expected = transformers_logits(folder, tokens)
    for name in BACKENDS:
        actual = baton_logits(folder / "model.gguf", tokens, backend_on_cpu(name))
        assert divergence(expected, actual) < (limit or divergence_limit(name, 4 if kind == Type.Q4_0 else None)), name


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", kind) for kind in (Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0)]
    + [("qwen2", Type.Q8_0), ("qwen3", Type.F32), ("gpt2", Type.F16), ("gpt2", Type.Q8_0)],
)
def test_values_are_kept(tmp_path, family, kind):
    assert_equals_transformers(save_random_model(tmp_path, family, **CONFIGS[family]), kind)
    assert describe_weights(open_checkpoint(str(tmp_path / "model.gguf")), "none") == "as stored"


def test_other_types_are_widened_and_the_banner_says_so(tmp_path):
    assert_equals_transformers(save_random_model(tmp_path, "llama", **DECODER), Type.Q5_1, limit=2e-3)
    assert describe_weights(open_checkpoint(str(tmp_path / "model.gguf")), "none") == "Q5_1 widened to Q8_0"


def test_yarn(tmp_path):
    def add_yarn(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_orig_ctx_len(64)

    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    folder = save_random_model(tmp_path, "qwen2", **DECODER, rope_parameters=rope)
    assert_equals_transformers(folder, Type.F32, add_yarn)


def test_frequency_divisors(tmp_path):
    folder = save_random_model(tmp_path, "llama", **DECODER, rope_parameters={"rope_type": "linear", "factor": 3.0})
    divisors = np.full(16, 3, np.float32)
    assert_equals_transformers(folder, Type.F32, lambda writer: writer.add_tensor("rope_freqs.weight", divisors))


def text_files_with(path, fill):
    writer = gguf.GGUFWriter(path, "llama")
    fill(writer)
    finish(writer)
    return read_text_files(str(path))


def assert_same_tokenizer(files, expected: Tokenizer):
    actual = Tokenizer.from_str(files["tokenizer.json"])
    assert actual.get_vocab_size() == expected.get_vocab_size()
    for text in TEXTS:
        ids = expected.encode(text).ids
        assert actual.encode(text).ids == ids
        assert actual.decode(ids) == expected.decode(ids)


@pytest.mark.parametrize(("model", "pre"), [(SMOLLM, "smollm"), ("distilbert/distilgpt2", "gpt-2")])
def test_real_tokenizers(tmp_path, model, pre):
    folder, original = locate(model, weights=False), read_text_files(model)
    files = text_files_with(tmp_path / "a.gguf", lambda writer: add_vocabulary(writer, folder, pre, padding=3))
    assert_same_tokenizer(files, Tokenizer.from_file(str(folder / "tokenizer.json")))
    assert files.get("chat_template.jinja") == original.get("chat_template.jinja")
    assert json.loads(files["generation_config.json"]) == {"eos_token_id": open_checkpoint(model).eos_ids}


def test_qwen_tokenizer(tmp_path):
    from transformers import Qwen2Tokenizer

    model = json.loads(read_text_files("distilbert/distilgpt2")["tokenizer.json"])["model"]
    expected = Qwen2Tokenizer(vocab=model["vocab"], merges=[tuple(merge.split(" ")) for merge in model["merges"]])
    expected.save_pretrained(tmp_path)
    files = text_files_with(tmp_path / "a.gguf", lambda writer: add_vocabulary(writer, tmp_path, "qwen2"))
    assert_same_tokenizer(files, expected.backend_tokenizer)


def test_sentencepiece_tokenizer(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "bc", "ab", "▁a", "▁abc", "▁", "a", "b", "c"]

    def fill(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(pieces)
        writer.add_token_scores([-float(rank) for rank in range(len(pieces))])
        writer.add_token_types([2, 3, 3, 6, 6] + [1] * 8)
        writer.add_bos_token_id(1)

    tokenizer = Tokenizer.from_str(text_files_with(tmp_path / "a.gguf", fill)["tokenizer.json"])
    encoded = tokenizer.encode("abc abé</s>")
    assert encoded.tokens == ["<s>", "▁abc", "▁", "ab", "<0xC3>", "<0xA9>", "</s>"]
    assert tokenizer.decode(encoded.ids) == "abc abé"
    assert tokenizer.encode(" abc").tokens == ["<s>", "▁", "▁abc"]


@pytest.fixture
def tiny_file(tmp_path):
    write_gguf(Path(tiny_llama()), tmp_path / "tiny.gguf", Type.Q4_0)
    return tmp_path / "tiny.gguf"


@pytest.mark.parametrize("keep", [0, 3, 20, 300, 5000, -40])
def test_truncated_file(tiny_file, keep):
    tiny_file.write_bytes(tiny_file.read_bytes()[:keep])
    with pytest.raises(SetupError, match=r"tiny\.gguf is truncated"):
        open_checkpoint(str(tiny_file))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [(b"llama", b"mamba", "mamba"), (b"gpt-2", b"viper", "viper"), (b"1.ffn_up", b"1.ffn_xx", "blk.1.ffn_xx")],
)
def test_unknown_parts_are_named(tiny_file, old, new, named):
    tiny_file.write_bytes(tiny_file.read_bytes().replace(old, new))
    with pytest.raises(SetupError, match=named):
        read_text_files(str(tiny_file))
        load_network(open_checkpoint(str(tiny_file)), backend_on_cpu("cpu"))


def test_a_damaged_header_loads_or_is_a_setup_error(tiny_file):
    original, chance, backend = tiny_file.read_bytes(), random.Random(0), backend_on_cpu("cpu")
    tensor_list = original.index(b"output.weight")
    loaded = 0
    for _ in range(150):
        damaged = bytearray(original)
        damaged[chance.choice((0, tensor_list - 500, tensor_list)) + chance.randrange(600)] = chance.randrange(256)
        tiny_file.write_bytes(damaged)
        with contextlib.suppress(SetupError), np.errstate(all="ignore"):
            checkpoint = open_checkpoint(str(tiny_file))
            load_network(checkpoint, backend)
            loaded += bool(checkpoint.text_files)
    assert 0 < loaded < 150
