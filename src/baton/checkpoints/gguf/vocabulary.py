"""The tokenizer.json, chat template and sampling defaults that a GGUF file's metadata amounts to."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec
from gguf import TokenType
from msgspec import Struct

from baton.checkpoints.gguf.header import Header
from baton.checkpoints.text_files import TextFiles, bundle
from baton.checkpoints.tokenizer import steps
from baton.checkpoints.tokenizer.steps import Step
from baton.request.errors import SetupError


@dataclass(frozen=True)
class _Splitting:
    """A file only names how text is prepared for BPE. These are the named models' own steps."""

    words: Step
    composes: bool = False  # to Unicode's NFC, even in files from before the key that says so
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # unless the file says


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        ("gpt-2", "phi-2", "granite-docling"): _Splitting(steps.byte_level()),
        ("smollm", "refact", "starcoder"): _Splitting(
            steps.in_turn({"type": "Digits", "individual_digits": True}, steps.byte_level())
        ),
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"): _Splitting(
            steps.split_into(steps.LLAMA3_WORDS), whole_words=True, adds_bos=True
        ),
        ("dbrx", "smaug-bpe"): _Splitting(steps.split_into(steps.LLAMA3_WORDS)),
        ("qwen2", "deepseek-r1-qwen"): _Splitting(steps.split_into(steps.QWEN2_WORDS), composes=True),
        ("qwen35",): _Splitting(steps.split_into(steps.QWEN3_5_WORDS)),
        ("tekken", "pixtral"): _Splitting(steps.split_into(steps.TEKKEN_WORDS), whole_words=True, adds_bos=True),
        ("gpt-4o",): _Splitting(steps.split_into(steps.O200K_WORDS)),
    }.items()
    for name in names
}
_MODELS = ("gpt2", "llama", "gemma4")
# A file holds one EOS id where generation_config.json lists several, so these are known by their text.
_ENDINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
}
_LONGEST_PIECE = 512  # SentencePiece's own limit
_PADDING = re.compile(r"\[PAD\d+\]")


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
    add_eos_token: bool = False
    add_space_prefix: bool = True
    normalizer_nfc: bool = False

    def text(self, token: int | None) -> str | None:
        return self.tokens[token] if token is not None and 0 <= token < len(self.tokens) else None


class _Templates(Struct):
    chat_template: str | None = None
    chat_template_tool_use: str | None = None


class _Sampling(Struct, rename={"temperature": "temp", "repetition_penalty": "penalty_repeat"}):
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


def text_files_of(header: Header) -> TextFiles:
    given = header.section("tokenizer.ggml", _Vocabulary)
    if given.model not in _MODELS:
        raise SetupError(f"{header.path} has the unsupported tokenizer {given.model!r}; known: {', '.join(_MODELS)}")
    if given.model == "gpt2" and given.pre not in _SPLITTINGS:
        known = ", ".join(_SPLITTINGS)
        raise SetupError(f"{header.path} has the unsupported pre-tokenizer {given.pre!r}; known: {known}")
    _drop_padding(given)
    if not given.tokens:
        raise SetupError(f"{header.path} has an empty vocabulary")
    ids = dict(zip(reversed(given.tokens), range(len(given.tokens) - 1, -1, -1), strict=True))  # the first one wins
    added = _added_tokens(given, header)
    tokenizer = {"version": "1.0", "added_tokens": added, "post_processor": _framing(given)}
    tokenizer |= _byte_level(given, ids) if given.model == "gpt2" else _sentencepiece(given, ids)

    named = {"bos": given.bos_token_id, "eos": given.eos_token_id}
    named |= {"unk": given.unknown_token_id, "pad": given.padding_token_id}
    special = {f"{name}_token": text for name, token in named.items() if (text := given.text(token))}
    found = header.section("tokenizer", _Templates)
    templates = {"default": found.chat_template, "tool_use": found.chat_template_tool_use}
    return bundle(
        msgspec.json.encode(tokenizer).decode(),
        special,
        _sampling_defaults(header) | {"eos_token_id": _eos_ids(given, added)},
        {name: text for name, text in templates.items() if text},
    )


def _sampling_defaults(header: Header) -> dict[str, Any]:
    """Rounding undoes the float32 that the file holds: 0.6, not 0.6000000238."""
    values = msgspec.structs.asdict(header.section("general.sampling", _Sampling))
    return {name: round(value, 6) for name, value in values.items() if value is not None}


def _drop_padding(given: _Vocabulary) -> None:
    """It fills the list up to the output layer's size, and must never be sampled. Older files call it unknown."""
    while 0 < len(given.tokens) <= len(given.token_type):
        kind = given.token_type[len(given.tokens) - 1]
        if kind != TokenType.UNUSED and (kind == TokenType.NORMAL or not _PADDING.fullmatch(given.tokens[-1])):
            return
        given.tokens.pop()


def _added_tokens(given: _Vocabulary, header: Header) -> list[dict[str, Any]]:
    # Phi-3's markers swallow the white space after them. No key says so: llama.cpp also goes by the model's name.
    strips = given.model == "llama" and re.search("phi[- ]?3", str(header.metadata.get("general.name")), re.IGNORECASE)
    kinds = {int(kind) for kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)}
    return [
        {"id": token, "content": text, "special": kind != TokenType.USER_DEFINED}
        | {"rstrip": bool(strips) and text not in ("<unk>", "<s>", "<|endoftext|>")}
        | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        for token, (text, kind) in enumerate(zip(given.tokens, given.token_type, strict=False))
        if kind in kinds
    ]


def _eos_ids(given: _Vocabulary, added: list[dict[str, Any]]) -> list[int]:
    found: dict[str, int] = {token["content"]: token["id"] for token in added if token["content"] in _ENDINGS}
    if "<|return|>" in found:  # in Harmony this ends a message, and the reply goes on
        found.pop("<|end|>", None)
    if given.pre == "smollm":  # its own generation_config.json lets a reply go on after this one
        found.pop("<|endoftext|>", None)
    stated = (given.eos_token_id, given.eot_token_id, given.eom_token_id)
    return sorted({*found.values(), *(token for token in stated if token is not None and given.text(token))})


def _byte_level(given: _Vocabulary, ids: dict[str, int]) -> dict[str, Any]:
    splitting = _SPLITTINGS[given.pre]
    return {
        "normalizer": steps.NFC if splitting.composes or given.normalizer_nfc else None,
        "pre_tokenizer": splitting.words,
        "model": {"type": "BPE", "vocab": ids, "merges": given.merges, "ignore_merges": splitting.whole_words},
        "decoder": steps.byte_level(),
    }


def _sentencepiece(given: _Vocabulary, ids: dict[str, int]) -> dict[str, Any]:
    """Gemma 4 lists its merges. The others join whichever neighbours make the best-scored piece, which is BPE too."""
    prefixed = given.add_space_prefix and given.model == "llama"
    merges: list[str] | list[tuple[str, str]] = given.merges
    if given.model == "llama":
        best_first = sorted(zip(given.scores, given.tokens, strict=False), key=lambda scored: -scored[0])
        merges = [
            (piece[:cut], piece[cut:])
            for _, piece in best_first
            for cut in range(1, min(len(piece), _LONGEST_PIECE))
            if piece[:cut] in ids and piece[cut:] in ids
        ]
    model = {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True, "fuse_unk": True}
    prefix = [{"type": "Prepend", "prepend": steps.SPACE_MARK}] if prefixed else []
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*prefix, steps.MARK_SPACES]},
        "model": model | {"unk_token": given.text(given.unknown_token_id or 0)},
        "decoder": steps.sentencepiece_decoder(prefixed),
    }


def _framing(given: _Vocabulary) -> Step | None:
    usual = given.model != "gpt2" or _SPLITTINGS[given.pre].adds_bos
    # Early Gemma 4 files wrongly say no.
    adds_bos = usual if given.add_bos_token is None or given.model == "gemma4" else given.add_bos_token
    ends = [given.bos_token_id if adds_bos else None, given.eos_token_id if given.add_eos_token else None]
    before, after = ({text: token} if token is not None and (text := given.text(token)) else {} for token in ends)
    return steps.framing([*before, "A", *after], ["B"], before | after) if before or after else None
