"""Ways to drive a guide, and tokenizers of both families with the added tokens that tool formats use."""

import json
import random
from collections.abc import Iterable
from functools import cache

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from baton.guides import Guide, Matcher
from baton.guides.cache import GuideCache
from baton.guides.vocabulary import Vocabulary
from baton.text.tokenizer import Tokenizer
from tests.support.models import tiny_llama


@cache
def byte_level(added: tuple[str, ...] = (), special: tuple[str, ...] = ()) -> Tokenizer:
    files = Tokenizer.load(tiny_llama()).files
    backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
    backend.add_tokens(list(added))
    backend.add_special_tokens(list(special))
    return Tokenizer({**files, "tokenizer.json": backend.to_str()})


@cache
def sentencepiece(special: tuple[str, ...] = ()) -> Tokenizer:
    """Laid out like Llama 2's and Mistral's: a space is U+2581, a text starts with one, and rare bytes are <0xNN>."""
    merges = [("▁", "a"), ("h", "e"), ("l", "l"), ("he", "ll"), ("hell", "o"), ("▁", "hello"), ("{", '"'), ("▁", "[")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    names += ["".join(pair) for pair in merges]
    vocabulary = {name: token_id for token_id, name in enumerate(names)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(["<unk>", "<s>", "</s>", *special])
    return Tokenizer({"tokenizer.json": backend.to_str(), "generation_config.json": json.dumps({"eos_token_id": [2]})})


@cache
def engine_guides(tokenizer: Tokenizer, force_tokens: bool = True) -> GuideCache:
    return GuideCache(Vocabulary.of(tokenizer, tokenizer.eos_ids, force_tokens))


def allowed_ids(matcher: Matcher) -> list[int]:
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()


def text_of(tokenizer: Tokenizer, token_ids: Iterable[int], errors: str = "strict") -> str:
    spoken = (token_id for token_id in token_ids if token_id not in tokenizer.eos_ids)
    return b"".join(map(tokenizer.token_bytes, spoken)).decode(errors=errors)


def accepts(guide: Guide | Matcher, token_ids: Iterable[int]) -> bool:
    """Uses the guide up."""
    try:
        for token_id in token_ids:
            guide.advance(token_id)
    except ValueError:
        return False
    return guide.is_complete


def wander(
    matcher: Matcher, tokenizer: Tokenizer, seed: float, liked: str = '"}]', limit: int | None = None
) -> list[int]:
    """The ids of a model that picks at random up to EOS, and often picks EOS, an added token or a liked character."""
    chance = random.Random(seed)
    favourites = {*tokenizer.added_tokens.values(), *(tokenizer.encode_fragment(one)[0] for one in liked)}
    token_ids: list[int] = []
    while not matcher.ended and len(token_ids) != limit:
        options = allowed_ids(matcher)
        preferred = sorted(favourites.intersection(options))
        token_ids.append(chance.choice(preferred if preferred and chance.random() < 0.3 else options))
        matcher.advance(token_ids[-1])
        assert len(token_ids) < 5000
    return token_ids
