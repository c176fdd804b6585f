import pytest

from baton.request.errors import InvalidRequest, SetupError
from baton.text.tokenizer import Tokenizer
from tests.guides.support import byte_level, sentencepiece

TEXTS = ["hello a", "  two spaces\n\ttab\r\n", "café 你好 🦩", "".join(map(chr, range(1, 0x180)))]


@pytest.mark.parametrize("family", [byte_level, sentencepiece])
@pytest.mark.parametrize("text", TEXTS)
def test_token_bytes_spell_the_text(family, text):
    tokenizer = family()
    prefix = " " * tokenizer.strips_leading_space
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))).decode() == prefix + text
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_fragment(text))).decode() == text
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_added_tokens_are_their_names_and_unknown_ids_are_nothing():
    tokenizer = byte_level(added=("é▁x",), special=("[CALL]",))
    assert [tokenizer.token_bytes(token_id) for token_id in (500, 501, 502, -1)] == [
        "é▁x".encode(),
        b"[CALL]",
        b"",
        b"",
    ]
    assert tokenizer.special_ids == {0, 1, 2, 501} and tokenizer.vocab_size == 502
    assert tokenizer.encode("[CALL]") == [501] and 501 not in tokenizer.encode_fragment("[CALL]")


def test_bos_is_added_only_when_asked_for():
    assert sentencepiece().encode("a", add_special_tokens=True) == [1, *sentencepiece().encode("a")]


def test_bad_input_is_named():
    with pytest.raises(InvalidRequest, match="surrogate"):
        byte_level().encode("a\ud83d")
    with pytest.raises(SetupError, match=r"tokenizer\.json"):
        Tokenizer({"tokenizer.json": "{}"})


def test_a_pair_is_framed_with_its_type_ids():
    tokenizer = Tokenizer.load("cross-encoder/ms-marco-MiniLM-L6-v2")
    pair = tokenizer.frame(*tokenizer.encode_texts(["Hello", "big world"]))
    assert (pair.ids, pair.type_ids) == ([101, 7592, 102, 2502, 2088, 102], [0, 0, 0, 1, 1, 1])
