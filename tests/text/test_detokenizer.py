import random

from baton.text.detokenizer import Detokenizer
from baton.text.tokenizer import Tokenizer
from tests.support.models import TOKENS, tiny_llama

tokenizer = Tokenizer.load(tiny_llama())


def test_any_ids_give_what_the_tokenizer_decodes():
    draw = random.Random(0)
    for _ in range(500):
        token_ids = draw.choices(range(TOKENS), k=20) + tokenizer.encode(".")
        for hidden in ((), tokenizer.special_ids):
            text = "".join(map(Detokenizer(tokenizer, hidden).feed, token_ids))
            assert text == tokenizer.decode(token_ids, skip_special=bool(hidden))


def test_a_character_waits_for_its_last_byte():
    pieces = list(map(Detokenizer(tokenizer).feed, tokenizer.encode("鱻\ufffd")))
    assert pieces == ["", "", "鱻", "", "", "\ufffd"]


def test_only_the_first_space_is_stripped():
    feed = Detokenizer(tokenizer, tokenizer.special_ids, strip_first_space=True).feed
    assert "".join(map(feed, tokenizer.encode("<|im_start|> the the"))) == "the the"
