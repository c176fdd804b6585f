"""The tokenizer classes of transformers 5, for the families that Baton runs.

A named class takes only the vocabulary, the merges and the post-processor from tokenizer.json. It brings all other
steps itself, with the options of tokenizer_config.json, so the file alone does not say which ids a text gets.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from baton.checkpoints.tokenizer import steps
from baton.checkpoints.tokenizer.parts import AddedToken, Parts
from baton.checkpoints.tokenizer.settings import Settings, TokenizerOptions
from baton.checkpoints.tokenizer.steps import Step
from baton.request.errors import SetupError


@dataclass(frozen=True)
class Inputs:
    options: TokenizerOptions
    parts: Parts
    special: Mapping[str, str]  # by name
    ids: Mapping[str, int]  # of added tokens

    def framing(self, single: str, second: str, second_type: int) -> Step:
        """Tokens are given by the first word of their names, as in "cls A sep"."""
        names = {word: f"{word}_token" for word in f"{single} {second}".split() if word not in ("A", "B")}
        if lacking := [name for name in names.values() if name not in self.special]:
            raise SetupError(f"the tokenizer of {self.parts.path.parent} needs a {lacking[0]}")
        texts = {word: self.special[name] for word, name in names.items()}
        first, rest = ([texts.get(word, word) for word in words.split()] for words in (single, second))
        return steps.framing(first, rest, {text: self.ids[text] for text in texts.values()}, second_type)


@dataclass(frozen=True)
class TokenizerClass:
    build: Callable[[Inputs], dict[str, Any]] | None = None  # None leaves the file's own steps
    defaults: Mapping[str, str] = field(default_factory=dict)  # special tokens, by the first word of their names
    resets_special_tokens: bool = False  # to plain matching, whatever the files say

    def default_tokens(self) -> dict[str, AddedToken | None]:
        return {f"{name}_token": AddedToken(text, special=True) for name, text in self.defaults.items()}


def _gpt2(given: Inputs) -> dict[str, Any]:
    words = steps.byte_level(bool(given.options.add_prefix_space))
    return {"model": {"type": "BPE"}, "pre_tokenizer": words, "decoder": steps.byte_level()}


def _gpt_neox(given: Inputs) -> dict[str, Any]:
    return _gpt2(given) | {"normalizer": steps.NFC, "post_processor": None}


def _qwen(words: str, given: Inputs) -> dict[str, Any]:
    split = steps.split_into(words, bool(given.options.add_prefix_space))
    return _gpt2(given) | {"normalizer": steps.NFC, "pre_tokenizer": split}


def _llama(given: Inputs) -> dict[str, Any]:
    prefixed = given.options.add_prefix_space is not False
    return {
        "model": {"type": "BPE", "fuse_unk": True, "byte_fallback": True},
        "pre_tokenizer": _metaspace("never" if not prefixed else "always" if given.options.legacy else "first", False),
        "decoder": steps.sentencepiece_decoder(prefixed),
    }


def _code_llama(given: Inputs) -> dict[str, Any]:
    return {
        "model": _gemma(given)["model"],
        "pre_tokenizer": _metaspace("never" if given.options.add_prefix_space is False else "first", False),
        "post_processor": given.framing("bos A", "bos B", 1),
        "decoder": steps.sentencepiece_decoder(True),
    }


def _gemma(given: Inputs) -> dict[str, Any]:
    return {
        "model": {"type": "BPE", "fuse_unk": True, "byte_fallback": True, "unk_token": given.special.get("unk_token")},
        "normalizer": steps.MARK_SPACES,
        "decoder": steps.sentencepiece_decoder(False),
    }


def _bert(given: Inputs) -> dict[str, Any]:
    options, unknown = given.options, given.special.get("unk_token", "[UNK]")
    model = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    cleaning = {"handle_chinese_chars": options.tokenize_chinese_chars, "strip_accents": options.strip_accents}
    return {
        "model": {"type": "WordPiece"} | model,
        "normalizer": {"type": "BertNormalizer", "clean_text": True, "lowercase": options.do_lower_case} | cleaning,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": given.framing("cls A sep", "B sep", 1),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _roberta(given: Inputs) -> dict[str, Any]:
    return _gpt2(given) | {"post_processor": given.framing("cls A sep", "sep B sep", 0)}


def _xlm_roberta(given: Inputs) -> dict[str, Any]:
    marks = _metaspace("never" if given.options.add_prefix_space is False else "always", True)
    return {
        "model": {"type": "Unigram", "unk_id": 3},
        "normalizer": given.parts.step("normalizer", "Precompiled"),
        "pre_tokenizer": steps.in_turn({"type": "WhitespaceSplit"}, marks),
        "post_processor": given.framing("bos A eos", "eos B eos", 0),
        "decoder": marks,
    }


def _metaspace(scheme: str, split: bool) -> Step:
    return {"type": "Metaspace", "replacement": steps.SPACE_MARK, "prepend_scheme": scheme, "split": split}


_PLAIN = "TokenizersBackend"
_END = "<|endoftext|>"
_QWEN_TOKENS = {"eos": _END, "unk": _END, "pad": _END}
_LLAMA_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA_TOKENS = _LLAMA_TOKENS | {"sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_INFILLING_TOKENS = {"prefix": "▁<PRE>", "middle": "▁<MID>", "suffix": "▁<SUF>", "eot": "▁<EOT>", "fill": "<FILL_ME>"}
_BERT = TokenizerClass(_bert, {name: f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")})
_CLASSES = {
    _PLAIN: TokenizerClass(),
    "PreTrainedTokenizer": TokenizerClass(),
    "GPT2Tokenizer": TokenizerClass(_gpt2, {"bos": _END, "eos": _END, "unk": _END}),
    "GPTNeoXTokenizer": TokenizerClass(_gpt_neox, {"bos": _END, "eos": _END, "unk": _END, "pad": "<|padding|>"}),
    "Qwen2Tokenizer": TokenizerClass(partial(_qwen, steps.QWEN2_WORDS), _QWEN_TOKENS, resets_special_tokens=True),
    "Qwen3_5Tokenizer": TokenizerClass(partial(_qwen, steps.QWEN3_5_WORDS), _QWEN_TOKENS),
    "LlamaTokenizer": TokenizerClass(_llama, _LLAMA_TOKENS),
    "CodeLlamaTokenizer": TokenizerClass(_code_llama, _LLAMA_TOKENS | _INFILLING_TOKENS),
    "GemmaTokenizer": TokenizerClass(_gemma, {name: f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}),
    **{f"{name}Tokenizer": _BERT for name in ("Bert", "DistilBert", "Electra", "MobileBert")},
    "RobertaTokenizer": TokenizerClass(_roberta, _ROBERTA_TOKENS),
    "XLMRobertaTokenizer": TokenizerClass(_xlm_roberta, _ROBERTA_TOKENS),
}
_MISTRALS = ("mistral", "mistral3", "ministral3")
# By model_type: the class that is used whatever the files name, and the class for files that name none.
_IMPOSED = {
    **dict.fromkeys((*_MISTRALS, "phi3", "granite", "granitemoehybrid"), _PLAIN),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    "qwen2": "Qwen2Tokenizer",
}
_USUAL = {
    **dict.fromkeys(("qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "GemmaTokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
    "gpt2": "GPT2Tokenizer",
    "bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


def class_of(folder: Path, settings: Settings, config: Mapping[str, Any], parts: Parts) -> TokenizerClass:
    family = str(config.get("model_type"))
    named = str(settings.options.tokenizer_class or config.get("tokenizer_class") or "").removesuffix("Fast")
    # Where a folder brings a class of its own, transformers corrects nothing, even if it does not run that code.
    as_named = (named or "auto_map") if settings.options.has_own_code else ""
    name = as_named or _IMPOSED.get(family) or named or _USUAL.get(family, _PLAIN)
    is_byte_level = parts.step("pre_tokenizer", "ByteLevel") or parts.step("decoder", "ByteLevel")
    if name == "LlamaTokenizer" and is_byte_level and not as_named:  # a common mistake, which transformers forgives
        name = _PLAIN
    if name not in _CLASSES:
        raise SetupError(
            f"{folder} names the tokenizer class {name!r:.80}, which Baton lacks, so it could give other ids than"
            ' transformers. To use tokenizer.json as it is, set "tokenizer_class" to "PreTrainedTokenizerFast" in'
            " tokenizer_config.json"
        )
    found = _CLASSES[name]
    if not found.build and not parts.path.exists():
        raise SetupError(f"{folder} has no tokenizer.json, and names no class that is built without one")
    if family in _MISTRALS and settings.options.fix_mistral_regex and (split := parts.step("pre_tokenizer", "Split")):
        split["pattern"] = {"Regex": steps.TEKKEN_WORDS}
    return found
