"""A guide goes on where it stood, after any kind of copy."""

import copy
import json
import os
import pickle
import shelve
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

from baton.guides import Guide
from baton.wire import decode, encode
from tests.guides.support import accepts, byte_level
from tests.support.models import EOS_ID, tiny_llama, write_tokenizer

SCHEMA = {"properties": {"city": {"type": "string"}, "days": {"type": "array"}}, "required": ["city", "days"]}
TEXT = '{"city": "你好 🦩", "days": [1, 2]}'
COPIES = {
    "pickle": lambda guide: pickle.loads(pickle.dumps(guide)),
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "wire": lambda guide: decode(encode({"nested": [guide]}))["nested"][0],
}
IN_A_NEW_PROCESS = """
import json, pickle, sys
data = sys.stdin.buffer.read()
if sys.argv[1] == "wire":
    from baton.wire import decode
    guide = decode([data])
else:
    guide = pickle.loads(data)
try:
    if sys.argv[2:]:
        guide.require_tokenizer(sys.argv[2])
    print(json.dumps(guide.allowed().tolist()))
except ValueError as error:
    print(json.dumps(str(error)))
"""


def halfway(tokenizer) -> Guide:
    guide = Guide.json_schema(SCHEMA, tokenizer)
    accepts(guide, byte_level().encode('{"city": "Par'))
    return guide


def in_a_new_process(data: bytes, *arguments: object):
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": os.devnull}
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, *map(str, arguments)]
    return json.loads(subprocess.run(command, input=data, env=offline, stdout=subprocess.PIPE, check=True).stdout)


def another_tokenizer(folder: Path) -> Path:
    """The same size and tokens, with two ids swapped."""
    write_tokenizer(folder)
    definition = json.loads((folder / "tokenizer.json").read_text())
    ids = definition["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "config.json").write_text("{}")
    return folder


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_at_any_token_is_equal_and_goes_on_alone(how):
    guide = Guide.json_schema(SCHEMA, tiny_llama())
    token_ids = [*byte_level().encode(TEXT), EOS_ID]
    for position, token_id in enumerate(token_ids):
        twin = COPIES[how](guide)
        assert twin == guide and twin.is_complete == guide.is_complete
        assert np.array_equal(twin.allowed(), guide.allowed())
        assert accepts(twin, token_ids[position:]) and twin != guide
        guide.advance(token_id)
    assert np.flatnonzero(COPIES[how](guide).allowed()).tolist() == [EOS_ID]


def test_equality_needs_the_same_source_and_vocabulary_but_not_the_same_folder(tmp_path):
    guide = Guide.regex("a+", tiny_llama())
    assert guide == Guide.regex("a+", shutil.copytree(tiny_llama(), tmp_path / "same"))
    assert guide != Guide.regex("a*", tiny_llama())
    assert guide != Guide.regex("a+", another_tokenizer(tmp_path / "other"))


def test_a_disk_cache_gives_it_back(tmp_path):
    with shelve.open(tmp_path / "cache") as cache:
        cache["guide"] = halfway(tiny_llama())
    with shelve.open(tmp_path / "cache") as cache:
        assert cache["guide"] == halfway(tiny_llama())


def test_a_pickle_needs_no_hub_and_no_files(tmp_path):
    guide = halfway(shutil.copytree(tiny_llama(), tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    assert in_a_new_process(pickle.dumps(guide), "pickle") == guide.allowed().tolist()


def test_the_wire_carries_no_vocabulary_so_the_receiver_needs_the_same_one(tmp_path):
    guide = halfway(shutil.copytree(tiny_llama(), tmp_path / "model"))
    (frame,) = encode(guide)
    assert len(frame) < 600
    assert in_a_new_process(frame, "wire") == guide.allowed().tolist()
    another_tokenizer(tmp_path / "model")
    assert "made for another tokenizer" in in_a_new_process(frame, "wire")
    shutil.rmtree(tmp_path / "model")
    assert "is not here" in in_a_new_process(frame, "wire")
    assert in_a_new_process(frame, "wire", tiny_llama()) == guide.allowed().tolist()


def test_another_tokenizer_is_refused(tmp_path):
    guide = pickle.loads(pickle.dumps(halfway(tiny_llama())))
    guide.require_tokenizer(tiny_llama())
    with pytest.raises(ValueError, match="made for another tokenizer"):
        guide.require_tokenizer(another_tokenizer(tmp_path))


def test_a_tokenizer_object_gives_the_same_guide_as_its_folder():
    class Fast:  # what is read of a fast tokenizer of transformers
        backend_tokenizer = tokenizers.Tokenizer.from_file(f"{tiny_llama()}/tokenizer.json")
        eos_token_id = EOS_ID
        __len__ = backend_tokenizer.get_vocab_size

    assert halfway(Fast()) == halfway(tiny_llama())
    with pytest.raises(TypeError, match="fast tokenizer"):
        halfway(SimpleNamespace())


def test_a_pickle_of_format_1_still_opens():
    guide = pickle.loads((Path(__file__).parent / "fixtures" / "guide-1.pickle").read_bytes())
    assert guide.token_ids == (1, 2) and not guide.is_complete  # "a" and "b" of /ab+c/, over <eos> a b c bc
    assert guide.allowed().tolist() == [False, False, True, True, True]
    guide.advance(4)
    assert guide.is_complete


@pytest.mark.parametrize("name", ["guide-1-schema", "guide-2-schema"])
def test_a_pickled_schema_goes_on_allowing_the_tokens_of_its_format(name):
    """Both stand after `{"b":1` of two optional integers, a and b. Each token is one character."""
    guide = pickle.loads(
        pickle.dumps(pickle.loads((Path(__file__).parent / "fixtures" / f"{name}.pickle").read_bytes()))
    )
    allowed = "".join(chr(31 + token_id) for token_id in np.flatnonzero(guide.allowed()))
    assert allowed == ("0123456789}" if name == "guide-1-schema" else ",0123456789}")


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="has format 3"):
        object.__new__(Guide).__setstate__({"version": 3})
