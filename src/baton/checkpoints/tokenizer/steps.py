"""Pieces of tokenizer.json that several families share, in folders and in GGUF files alike."""

from collections.abc import Mapping
from typing import Any

Step = dict[str, Any]

SPACE_MARK = "▁"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _plain_words(digits: str, marks: str = "") -> str:
    letters = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return rf"{_CONTRACTION}|{_LEAD}{letters}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# How each family cuts a text into words before BPE.
LLAMA3_WORDS = _plain_words(r"\p{N}{1,3}")
QWEN2_WORDS = _plain_words(r"\p{N}")
QWEN3_5_WORDS = _plain_words(r"\p{N}", marks=r"\p{M}")
TEKKEN_WORDS = _cased_words(r"\p{N}")
O200K_WORDS = _cased_words(r"\p{N}{1,3}", ending=f"{_CONTRACTION}?")

NFC = {"type": "NFC"}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}


def byte_level(add_prefix_space: bool = False, use_regex: bool = True) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def in_turn(*pre_tokenizers: Step) -> Step:
    return {"type": "Sequence", "pretokenizers": list(pre_tokenizers)}


def split_into(words: str, add_prefix_space: bool = False) -> Step:
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    return in_turn(split, byte_level(add_prefix_space, use_regex=False))


def sentencepiece_decoder(strip_space: bool) -> Step:
    spaces = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if strip_space else []
    return {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]}


def framing(single: list[str], second: list[str], ids: Mapping[str, int], second_type: int = 1) -> Step:
    """Puts tokens around a text, which is "A" in `single`. A pair goes on with `second`, where its other is "B"."""

    def pieces(names: list[str], type_id: int) -> list[Step]:
        return [{"SpecialToken" if name in ids else "Sequence": {"id": name, "type_id": type_id}} for name in names]

    return {
        "type": "TemplateProcessing",
        "single": pieces(single, 0),
        "pair": pieces(single, 0) + pieces(second, second_type),
        "special_tokens": {name: {"id": name, "ids": [number], "tokens": [name]} for name, number in ids.items()},
    }
