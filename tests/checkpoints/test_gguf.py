import json
import math
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from baton.checkpoints import open_checkpoint, read_text_files
from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.footprint import describe_weights
from baton.checkpoints.gguf.architectures.common import renamed, tensors_of
from baton.checkpoints.gguf.blocks import to_floats
from baton.checkpoints.gguf.header import read_header
from baton.checkpoints.gguf.narrow import as_q8_0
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


def assert_equals_transformers(folder, kind, extra=lambda writer: None, limit=None, **options):
    write_tokenizer(folder)
    save_file(
        write_gguf(folder, folder / "model.gguf", kind, extra, **options),
        folder / "model.safetensors",
        {"format": "pt"},
    )
    tokens = random_tokens(40)
    expected = transformers_logits(folder, tokens)
    for name in BACKENDS:
        actual = baton_logits(folder / "model.gguf", tokens, backend_on_cpu(name))
        assert divergence(expected, actual) < (limit or divergence_limit(name, kind in (Type.Q4_0, Type.Q8_0))), name


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", kind) for kind in (Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0)]
    + [("qwen2", Type.Q8_0), ("qwen3", Type.F32), ("gpt2", Type.F16), ("gpt2", Type.Q8_0)],
)
def test_values_are_kept(tmp_path, family, kind):
    assert_equals_transformers(save_random_model(tmp_path, family, **CONFIGS[family]), kind)
    assert describe_weights(open_checkpoint(str(tmp_path / "model.gguf")), "none") == "as stored"


def test_other_types_are_widened_and_the_banner_says_so(tmp_path):
    assert_equals_transformers(save_random_model(tmp_path, "llama", **DECODER), Type.Q5_1, limit=4e-3)
    assert describe_weights(open_checkpoint(str(tmp_path / "model.gguf")), "none") == "Q5_1 widened to Q8_0"


@pytest.mark.parametrize(("family", "kind"), [("llama", Type.Q8_0), ("qwen2", Type.F16)])
def test_fused_queries_keys_and_values(tmp_path, family, kind):
    assert_equals_transformers(save_random_model(tmp_path, family, **CONFIGS[family]), kind, fuse_qkv=True)


def test_biases_that_only_some_matrices_have_are_applied(tmp_path):
    folder = save_random_model(tmp_path, "llama", **DECODER, attention_bias=True)
    write_tokenizer(folder)
    arrays, tokens = load_file(folder / "model.safetensors"), random_tokens(20)
    save_file(
        {name: array * ("o_proj.bias" not in name) for name, array in arrays.items()}, folder / "model.safetensors"
    )
    expected = transformers_logits(folder, tokens)
    save_file(
        {name: array for name, array in arrays.items() if "o_proj.bias" not in name}, folder / "model.safetensors"
    )
    write_gguf(folder, folder / "model.gguf")
    assert divergence(expected, baton_logits(folder / "model.gguf", tokens, backend_on_cpu("cpu"))) < 1e-4


@pytest.mark.parametrize(("factor", "gain"), [(4.0, None), (4.0, 1.3), (1.0, 1.3)])
def test_yarn_and_the_attention_factor_as_llama_cpp_reads_them(tmp_path, factor, gain):
    def add_yarn(writer):
        if factor > 1:
            writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
            writer.add_rope_scaling_factor(factor)
            writer.add_rope_scaling_orig_ctx_len(64)
        if gain:
            writer.add_rope_scaling_attn_factors(gain)
        writer.add_rope_scaling_yarn_attn_factor(0.5)  # ignored

    rope = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 64}
    rope["attention_factor"] = (gain or 1) * (1 + 0.1 * math.log(factor))
    folder = save_random_model(tmp_path, "qwen2", **DECODER, rope_parameters=rope)
    assert_equals_transformers(folder, Type.F32, add_yarn)


@pytest.mark.parametrize(
    ("kind", "first_byte", "expected"),
    [("Q1_0", 0b0110, [-1, 1, 1, -1] + [-1] * 124), ("Q2_0", 0b11100100, [-1, 0, 1, 2] + [-1] * 60)],
)
def test_the_narrowest_types(kind, first_byte, expected):
    def block(scale):
        return [*np.float16(scale).tobytes(), first_byte, *bytes(15)]

    values = to_floats(as_q8_0(kind, np.array([block(0.5) + block(3), block(1) + block(-2)], np.uint8))[::-1])
    assert np.array_equal(values, np.kron([[1, -2], [0.5, 3]], expected))


def test_stacked_experts_are_readable(tmp_path):
    values = gguf.quantize(np.random.default_rng(0).standard_normal((3, 4, 64), np.float32), Type.Q8_0)
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_tensor("blk.7.ffn_up_exps.weight", values, raw_dtype=Type.Q8_0)
    finish(writer)
    tensors = renamed(tensors_of(read_header(tmp_path / "a.gguf")), {"blk.{}.ffn_up_exps.weight": "up.{}"})
    experts = Checkpoint("a", {}, tensors, dict).experts("up.7", 3, 4, 64)
    assert np.array_equal([to_floats(expert) for expert in experts], gguf.dequantize(values, Type.Q8_0))
    changed = tensors_of(read_header(tmp_path / "a.gguf"))["blk.7.ffn_up_exps.weight"].changed(
        lambda x: x[1] - 1, 4, 64
    )
    actual = Checkpoint("a", {}, {"one": changed.stored()}, dict).weight("one", 4, 64)
    assert np.array_equal(actual, gguf.dequantize(values[1], Type.Q8_0) - 1)


def test_frequency_divisors(tmp_path):
    folder = save_random_model(tmp_path, "llama", **DECODER, rope_parameters={"rope_type": "linear", "factor": 3.0})
    divisors = np.full(16, 3, np.float32)
    assert_equals_transformers(folder, Type.F32, lambda writer: writer.add_tensor("rope_freqs.weight", divisors))
    updated = open_checkpoint(str(folder / "model.gguf")).with_file(folder / "model.safetensors")
    assert np.array_equal(updated.vector("rope_freqs.weight", 16), divisors)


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


def test_sampling_defaults_reach_the_generation_config(tmp_path):
    def add_defaults(writer):
        writer.add_float32("general.sampling.temp", 0.6)
        writer.add_int32("general.sampling.top_k", 20)
        writer.add_float32("general.sampling.penalty_repeat", 1.05)

    write_gguf(Path(tiny_llama()), tmp_path / "a.gguf", extra=add_defaults)
    generation = json.loads(read_text_files(str(tmp_path / "a.gguf"))["generation_config.json"])
    assert generation == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05, "eos_token_id": [0, 2]}


def test_a_file_of_any_name_and_a_folder_of_files(tiny_file):
    expected, folder = open_checkpoint(str(tiny_file)).content_hash, tiny_file.parent
    assert open_checkpoint(str(folder)).content_hash == expected
    write_gguf(Path(tiny_llama()), folder / "tiny-F32.gguf")
    tiny_file.rename(folder / "tiny-Q4_0.gguf")
    assert open_checkpoint(f"{folder}:q4_0").content_hash == expected
    assert open_checkpoint(str((folder / "tiny-Q4_0.gguf").rename(folder / "sha256:0a1b"))).content_hash == expected


def test_a_split_file_opens_by_any_part_and_misses_none(tiny_file):
    write_gguf(Path(tiny_llama()), tiny_file.with_name("cut.gguf"), Type.Q4_0, tensors_a_part=8)
    first, second, third = sorted(tiny_file.parent.glob("cut-*"))
    assert open_checkpoint(str(second)).content_hash == open_checkpoint(str(tiny_file)).content_hash
    third.replace(second)
    with pytest.raises(SetupError, match=f"cannot read .*{third.name}"):
        open_checkpoint(str(first))
    third.symlink_to(second)
    with pytest.raises(SetupError, match="named as part 2 of 3"):
        open_checkpoint(str(first))
    with pytest.raises(SetupError, match="one of 3 parts"):
        open_checkpoint(str(first.rename(tiny_file)))


def test_the_hash_covers_the_dequantizer_only_where_it_is_used(tiny_file, monkeypatch):
    write_gguf(Path(tiny_llama()), widened := tiny_file.with_name("widened.gguf"), Type.Q5_1)
    before = [open_checkpoint(str(path)).content_hash for path in (tiny_file, widened)]
    monkeypatch.setattr("importlib.metadata.version", lambda _: "99")
    after = [open_checkpoint(str(path)).content_hash for path in (tiny_file, widened)]
    assert before[0] == after[0] and before[1] != after[1]
