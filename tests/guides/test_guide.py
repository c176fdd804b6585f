"""What the public `Guide` allows."""

import copy
import re

import numpy as np
import pydantic
import pytest

from baton.guides import Guide
from tests.guides.support import accepts, byte_level
from tests.support.models import EOS_ID, TOKENS, tiny_llama

SUMS = 'start: sum\nsum: term ("+" term)*\nterm: /[0-9]+/ | "(" sum ")"'


class Pet(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0, le=30)


@pytest.mark.parametrize(
    ("make", "source", "good", "bad"),
    [
        (Guide.regex, r"\d{2}-[a-c]+", ["12-abc"], ["12-", "1-a", "12-ad", "٣٣-a"]),
        (Guide.regex, "^a/b\n c$", ["a/b\n c"], ["a/b"]),
        (Guide.regex, "", [""], ["a"]),
        (Guide.regex, r"a\\", ["a\\"], ["a"]),
        (Guide.choice, ["yes", "yes!", "", '🦩 "x"\\\x7f\n'], ["yes", "yes!", "", '🦩 "x"\\\x7f\n'], ["ye", "no"]),
        (Guide.choice, ["a.c", "x|y"], ["a.c", "x|y"], ["abc", "x"]),
        (Guide.grammar, SUMS, ["1+(20+3)"], ["1+(2", "1 + 2"]),
        (Guide.grammar, "\ufeff" + SUMS.replace("\n", " \r\n\r\n") + "\r\n", ["1+2"], ["1+"]),
        (Guide.grammar, 'root ::= "yes" | "no"', ["yes", "no"], ["ye"]),
        (Guide.grammar, '\ufeff# a\r\n\r\nroot ::= w+ "a" "\\u00e9"\r\nw ::= [a-z\\x2d]\r\n', ["b-aé"], ["aé"]),
        (Guide.grammar, 'root ::= "(" root? ")" | my-n\nmy-n ::= [0-9]{1,2}', ["((12))", "()"], ["(123)"]),
        (Guide.json_schema, '\ufeff{\r\n\t"type": "null"\r\n}\r\n', ["null"], ["1"]),
        (Guide.json_schema, Pet, ['{"age": 30}'], ['{"age": 31}', "{}"]),
        (Guide.json_schema, '{"type": "object"}', ['{"a": [1, {"b": null}]}', "{}"], ["[]", '{"a"}']),
        (Guide.json_schema, True, ["1", '"a"'], ["a"]),
    ],
)
def test_only_whole_matches_are_complete(make, source, good, bad):
    for text in good + bad:
        assert accepts(make(source, tokenizer=tiny_llama()), byte_level().encode(text)) == (text in good), text


def test_the_mask_is_exactly_the_tokens_that_continue_a_match():
    choices = [b"the weather in Paris", b"the", "café".encode()]
    tokenizer, text = byte_level(), b""
    guide = Guide.choice([choice.decode() for choice in choices], tiny_llama())
    for token_id in tokenizer.encode("the weather in Paris"):
        expected = [any(choice.startswith(text + token) for choice in choices) for token in tokenizer.vocabulary]
        expected[EOS_ID] = text in choices
        assert guide.allowed().tolist() == expected
        guide.advance(token_id)
        text += tokenizer.token_bytes(token_id)


def test_advance_raises_exactly_where_the_mask_forbids_and_changes_nothing():
    guide = Guide.regex("the [a-z]+", tiny_llama())
    allowed = guide.allowed()
    assert (allowed.shape, allowed.dtype) == ((TOKENS,), np.bool_)
    for token_id in np.flatnonzero(allowed):
        copy.copy(guide).advance(token_id)
    for token_id in [*np.flatnonzero(~allowed), -1, TOKENS, 2**70]:
        with pytest.raises(ValueError, match="does not allow"):
            guide.advance(token_id)
    assert guide.token_ids == () and np.array_equal(guide.allowed(), allowed)


def test_after_eos_only_eos_is_allowed():
    guide = Guide.regex("a+", tiny_llama())
    assert accepts(guide, [*byte_level().encode("a"), EOS_ID, EOS_ID])
    assert np.flatnonzero(guide.allowed()).tolist() == [EOS_ID]


def test_a_callers_edit_of_the_mask_does_not_reach_the_guide():
    guide = Guide.regex("a", tiny_llama())
    guide.allowed()[:] = True
    assert guide.allowed().sum() == 1


@pytest.mark.parametrize(
    ("make", "source", "message"),
    [
        (Guide.regex, "(ab", "unclosed group"),
        (Guide.regex, "(?=a)a", "look-around"),
        (Guide.regex, "a\\", "lone backslash"),
        (Guide.regex, r"[^\s\S]", "no text matches"),
        (Guide.grammar, "start: missing", "missing"),
        (Guide.grammar, 'begin: "a"', "start"),
        (Guide.grammar, "root ::= missing", "as GBNF, Rule 'missing' not found"),
        (Guide.choice, [], "one or more strings"),
        (Guide.choice, "yes", "one or more strings"),
        (Guide.choice, [1], "one or more strings"),
        (Guide.json_schema, "{", "JSON Schema cannot be used"),
        (Guide.json_schema, [], "must be a JSON object"),
        pytest.param(Guide.json_schema, "[" * 100_000, "JSON Schema cannot be used", id="deep"),
        pytest.param(Guide.regex, "a" * 2_100_000, "the limit is 2097152", id="large"),
    ],
)
def test_a_broken_source_is_refused_in_one_line(make, source, message):
    with pytest.raises(ValueError, match=re.escape(message)) as caught:
        make(source, tiny_llama())
    assert "\n" not in str(caught.value)
