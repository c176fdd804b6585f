"""However a folder's tokenizer files are filled in, texts get the ids that transformers gives them."""

import json
import random
import shutil
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from baton.checkpoints import read_text_files
from baton.checkpoints.locate import locate
from baton.request.errors import SetupError
from baton.text.tokenizer import Tokenizer
from tests.support.models import SMOLLM, SPECIAL_TOKENS, tiny_llama

MARKERS = [*SPECIAL_TOKENS, "<s>", "</s>", "<unk>", "<pad>", "<mask>", "[CLS]", "[SEP]", "<new>", "<other>", "user"]
TEXTS = [
    "Hello world",
    " It's 12345.67,\n\n1. I'LL go  2 CAFÉS, cafe\u0301\t你好 🙂 ",
    *(f"{marker}the {marker} a{marker}b\n{marker}" for marker in MARKERS),
]
CLASSES = ["PreTrainedTokenizerFast", "TokenizersBackend", None]
BYTE_FAMILIES = "llama mistral ministral3 qwen2 qwen3 qwen3_moe qwen3_5 qwen3_5_text qwen3_5_moe gpt2 gpt_oss granite"
BYTE_FAMILIES += " granitemoehybrid lfm2 lfm2_moe smollm3 roberta"
FAMILIES = {
    "bytes": (
        BYTE_FAMILIES.split(),
        [*CLASSES, "GPT2Tokenizer", "Qwen2TokenizerFast", "LlamaTokenizerFast", "RobertaTokenizer", "GPTNeoXTokenizer"],
    ),
    "pieces": (
        ["llama", "mistral", "phi3", "gemma3_text", "gemma4", "gemma4_text"],
        [*CLASSES, "LlamaTokenizer", "GemmaTokenizerFast", "CodeLlamaTokenizer"],
    ),
    "words": (
        ["bert"],
        [*CLASSES, *(f"{name}Tokenizer" for name in ("Bert", "DistilBert", "Electra", "MobileBert"))],
    ),
    "unigram": (["xlm-roberta", "bert"], ["PreTrainedTokenizerFast", "XLMRobertaTokenizer"]),
}


@cache
def tokenizer_json(kind):
    if kind == "bytes":
        return Path(tiny_llama(), "tokenizer.json").read_text()
    special = ["<s>", "<pad>", "</s>", "<unk>"] if kind != "words" else ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
    options = {"vocab_size": 120, "special_tokens": special, "show_progress": False}
    model, trainer = {
        "pieces": (models.BPE(unk_token="<unk>"), trainers.BpeTrainer(**options)),
        "words": (models.WordPiece(), trainers.WordPieceTrainer(**options)),
        "unigram": (models.Unigram(), trainers.UnigramTrainer(unk_token="<unk>", **options)),
    }[kind]
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace() if kind == "words" else pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator(["Hello world, the user's café: it's 12 a b go. I'LL GO 你"], trainer)
    if kind == "pieces":  # as Llama 2's file has it
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(f"{special[0]} $A", special_tokens=[(special[0], 0)])
    return tokenizer.to_str()


def write_at_random(folder, chance):
    def token(text):
        flags = ("lstrip", "rstrip", "single_word", "normalized", "special")
        return {"content": text} | {flag: chance.random() < (0.6 if flag == "special" else 0.2) for flag in flags}

    def some_tokens(typed):
        names = chance.sample(["bos_token", "eos_token", "pad_token", "image_token"], chance.randrange(4))
        spell = [str, str, lambda text: token(text) | ({"__type": "AddedToken"} if typed else {})]
        extra = chance.choice(["additional_special_tokens", "extra_special_tokens", "other"])
        return {name: chance.choice(spell)(chance.choice(MARKERS)) for name in names} | {
            extra: chance.sample(MARKERS, 2)
        }

    kind = chance.choice(["bytes", "bytes", "bytes", "pieces", "pieces", "words", "unigram"])
    family, named = map(chance.choice, FAMILIES[kind])
    file = json.loads(tokenizer_json(kind))
    listed = {each["id"]: token(each["content"]) for each in file["added_tokens"] if chance.random() < 0.7}
    listed |= {len(file["model"]["vocab"]): token("<new>")} if chance.random() < 0.5 else {}
    file["added_tokens"] = [each for each in file["added_tokens"] if chance.random() < 0.7]
    switches = ("add_prefix_space", "add_bos_token", "add_eos_token", "legacy", "do_lower_case", "strip_accents")
    settings = {name: chance.random() < 0.5 for name in chance.sample(switches, 3)} | some_tokens(typed=True)
    settings |= {"tokenizer_class": named} if named else {}
    settings |= {"added_tokens_decoder": listed} if chance.random() < 0.5 else {}
    settings |= {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}} if named and chance.random() < 0.2 else {}
    files = {"config": {"model_type": family}, "tokenizer": file, "tokenizer_config": settings}
    files |= {"special_tokens_map": some_tokens(typed=False)} if chance.random() < 0.5 else {}
    files |= {"added_tokens": {"<other>": len(file["model"]["vocab"])}} if chance.random() < 0.3 else {}
    folder.mkdir()
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def assert_as_in_transformers(folder):
    from transformers import AutoTokenizer

    expected, actual = AutoTokenizer.from_pretrained(folder, trust_remote_code=False), Tokenizer.load(str(folder))
    assert actual.config == expected.special_tokens_map, folder
    assert actual.added_tokens == expected.added_tokens_encoder, folder
    stated = json.loads(actual.files["tokenizer.json"])["added_tokens"]  # engines read the ids from here
    assert {token["content"]: token["id"] for token in stated} == actual.added_tokens
    for text in TEXTS:
        assert actual.encode(text, add_special_tokens=True) == expected.encode(text), (folder, text)
    pair, framed = expected(*TEXTS[:2], return_token_type_ids=True), actual.frame(*actual.encode_texts(TEXTS[:2]))
    assert framed.ids == pair["input_ids"], folder
    return framed.type_ids, pair["token_type_ids"]


def test_folders_filled_in_at_random(tmp_path):
    for seed in range(150):
        write_at_random(tmp_path / str(seed), random.Random(seed))
        assert_as_in_transformers(tmp_path / str(seed))


@pytest.mark.parametrize("model", [SMOLLM, "distilbert/distilgpt2", "cross-encoder/ms-marco-MiniLM-L6-v2"])
def test_real_folders(model):
    actual_types, expected_types = assert_as_in_transformers(locate(model, weights=False))
    assert "marco" not in model or actual_types == expected_types


@pytest.mark.parametrize(("kind", "family"), [("bytes", "gpt2"), ("words", "bert")])
def test_folders_from_before_tokenizer_json(tmp_path, kind, family):
    tokenizers.Tokenizer.from_str(tokenizer_json(kind)).model.save(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    assert_as_in_transformers(tmp_path)


def copy_with(folder, **settings):
    shutil.copytree(tiny_llama(), folder, dirs_exist_ok=True)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return str(folder)


@pytest.mark.parametrize("name", ["split_special_tokens", "sanitize_control_tokens"])
def test_settings_that_would_give_other_ids_are_refused(tmp_path, name):
    with pytest.raises(SetupError, match=name):
        read_text_files(copy_with(tmp_path, **{name: True}))


def test_an_unknown_class_is_refused_and_the_advice_works(tmp_path):
    with pytest.raises(SetupError, match=r"BertJapaneseTokenizer.*PreTrainedTokenizerFast"):
        read_text_files(copy_with(tmp_path, tokenizer_class="BertJapaneseTokenizer"))
    with pytest.raises(SetupError, match="auto_map"):
        read_text_files(copy_with(tmp_path, tokenizer_class=None, auto_map={"AutoTokenizer": ["own.Tokenizer", None]}))
    assert_as_in_transformers(copy_with(tmp_path, tokenizer_class="PreTrainedTokenizerFast"))


def test_a_sentencepiece_model_alone_is_refused_by_name(tmp_path):
    Path(copy_with(tmp_path), "tokenizer.json").rename(tmp_path / "tokenizer.model")
    with pytest.raises(SetupError, match=r"tokenizer\.model.*save_pretrained"):
        read_text_files(str(tmp_path))


def test_an_empty_template_is_warned_of(tmp_path, caplog):
    (tmp_path / "chat_template.jinja").write_text("\n")
    read_text_files(copy_with(tmp_path))
    assert "is empty" in caplog.text


def test_small_files_as_other_editors_save_them(tmp_path):
    expected = read_text_files(copy_with(tmp_path))
    (tmp_path / "chat_template.jinja").write_text(expected["chat_template.jinja"], "utf-8-sig", newline="\r\n")
    for path in tmp_path.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent="\t", ensure_ascii=False)
        path.write_text(f"\n{text}\n\n", "utf-8-sig", newline="\r\n")
    assert read_text_files(str(tmp_path)) == expected
