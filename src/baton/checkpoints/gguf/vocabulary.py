"""The tokenizer.json and chat template that a GGUF file's metadata amounts to."""

import json
from typing import Any

from gguf import TokenType
from msgspec import Struct

from baton.checkpoints.gguf.header import Header
from baton.checkpoints.text_files import TextFiles, bundle
from baton.request.errors import SetupError

# A file only names how text is cut into words before BPE. These are the named models' own patterns.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_LLAMA3 = ("llama-bpe", "llama3", "llama-v3")
_QWEN2 = ("qwen2", "deepseek-r1-qwen")
_PATTERNS = {
    **dict.fromkeys(_LLAMA3, _WORDS + r"\p{N}{1,3}" + _REST),
    **dict.fromkeys(_QWEN2, _WORDS + r"\p{N}" + _REST),
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}" + _REST.replace(r"[\r\n]*", r"[\r\n/]*"),
}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
_SPLITTERS: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES],
} | {
    name: [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
        _BYTES | {"use_regex": False},
    ]
    for name, pattern in _PATTERNS.items()
}
# A file holds one EOS id where generation_config.json lists several, so these are known by their text.
_ENDINGS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>"}
_SPACE = "▁"


class _Vocabulary(Struct):
    model: str
    tokens: list[str]
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    pre: str = "gpt-2"
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_space_prefix: bool = True

    def text(self, token: int | None) -> str | None:
        return self.tokens[token] if token is not None and 0 <= token < len(self.tokens) else None


class _Templates(Struct):
    chat_template: str | None = None
    chat_template_tool_use: str | None = None


def text_files_of(header: Header) -> TextFiles:
    given = header.section("tokenizer.ggml", _Vocabulary)
    if given.model not in ("gpt2", "llama"):
        raise SetupError(f"{header.path} has the unsupported tokenizer {given.model!r}; known: gpt2, llama")
    if given.model == "gpt2" and given.pre not in _SPLITTERS:
        known = ", ".join(_SPLITTERS)
        raise SetupError(f"{header.path} has the unsupported pre-tokenizer {given.pre!r}; known: {known}")
    while given.token_type[len(given.tokens) - 1 : len(given.tokens)] == [TokenType.UNUSED]:
        given.tokens.pop()  # padding up to the output layer's size, which must never be sampled
    ids = {text: token for token, text in reversed(list(enumerate(given.tokens)))}
    added = [
        {"id": token, "content": text, "special": kind != TokenType.USER_DEFINED}
        | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        for token, (text, kind) in enumerate(zip(given.tokens, given.token_type, strict=False))
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    ]
    tokenizer = {"version": "1.0", "added_tokens": added, "post_processor": _bos_adder(given)}
    tokenizer |= _byte_level(given, ids) if given.model == "gpt2" else _sentencepiece(given, ids)

    named = {"bos": given.bos_token_id, "eos": given.eos_token_id}
    named |= {"unk": given.unknown_token_id, "pad": given.padding_token_id}
    special = {f"{name}_token": text for name, token in named.items() if (text := given.text(token))}
    eos_ids = {token for token in (given.eos_token_id, given.eot_token_id, given.eom_token_id) if given.text(token)}
    endings = _ENDINGS | ({"<|endoftext|>"} if given.pre in _QWEN2 else set())
    eos_ids |= {ids[text] for text in endings & {token["content"] for token in added if token["special"]}}
    found = header.section("tokenizer", _Templates)
    templates = {"default": found.chat_template, "tool_use": found.chat_template_tool_use}
    return bundle(
        json.dumps(tokenizer, ensure_ascii=False),
        special,
        {"eos_token_id": sorted(token for token in eos_ids if token is not None)},
        {name: text for name, text in templates.items() if text},
    )


def _byte_level(given: _Vocabulary, ids: dict[str, int]) -> dict[str, Any]:
    whole_words = given.pre in (*_LLAMA3, "tekken")
    return {
        "normalizer": {"type": "NFC"} if given.pre in _QWEN2 else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _SPLITTERS[given.pre]},
        "model": {"type": "BPE", "vocab": ids, "merges": given.merges, "ignore_merges": whole_words},
        "decoder": _BYTES,
    }


def _sentencepiece(given: _Vocabulary, ids: dict[str, int]) -> dict[str, Any]:
    """SentencePiece joins whichever neighbours make the best-scored piece: BPE, with merges in that order."""
    best_first = sorted(zip(given.scores, given.tokens, strict=False), key=lambda scored: -scored[0])
    cuts = ((piece[:cut], piece[cut:]) for _, piece in best_first for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    model = {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True, "fuse_unk": True}
    prefix = [{"type": "Prepend", "prepend": _SPACE}] if given.add_space_prefix else []
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(given.add_space_prefix), "stop": 0},
    ]
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*prefix, spaces]},
        "model": model | {"unk_token": given.text(given.unknown_token_id or 0)},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _bos_adder(given: _Vocabulary) -> dict[str, Any] | None:
    usual = given.model == "llama" or given.pre in (*_LLAMA3, "tekken")
    bos = given.text(given.bos_token_id)
    if bos is None or not (usual if given.add_bos_token is None else given.add_bos_token):
        return None
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {bos: {"id": bos, "ids": [given.bos_token_id], "tokens": [bos]}},
    }
