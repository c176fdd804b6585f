"""The tokenizers of GGUF files, token for token on the real vocabularies and texts of llama.cpp's own tests."""

import pytest

from baton.text.tokenizer import Tokenizer
from tests.support.llama_cpp import llama_cpp_source

SEPARATOR = "\n__ggml_vocab_test__\n"
ENDINGS = {
    "gemma-4": {"<eos>", "<turn|>", "<|tool_response>"},
    "gpt-2": {"<|endoftext|>"},
    "llama-bpe": {"<|end_of_text|>", "<|eot_id|>"},
    "llama-spm": {"</s>"},
    "phi-3": {"<|endoftext|>", "<|end|>"},
    "qwen2": {"<|endoftext|>", "<|im_end|>"},
    "qwen35": {"<|endoftext|>", "<|im_end|>"},
    "refact": {"<|endoftext|>"},
    "starcoder": {"<|endoftext|>"},
}


@pytest.mark.parametrize("name", ENDINGS)
def test_texts_get_the_ids_of_llama_cpp(name):
    path = llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    tokenizer = Tokenizer.load(str(path))
    assert len(texts) > 40
    for text, ids in zip(texts, expected, strict=True):
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == text
    assert {tokenizer.decode([token], skip_special=False) for token in tokenizer.eos_ids} == ENDINGS[name]
    has_bos = name in ("gemma-4", "llama-bpe", "llama-spm", "phi-3")
    assert len(tokenizer.encode("", add_special_tokens=True)) == has_bos
    if name == "phi-3":
        assert tokenizer.encode("<|user|>\n Hi") == tokenizer.encode("<|user|>Hi")
        assert tokenizer.vocab_size == 32011
