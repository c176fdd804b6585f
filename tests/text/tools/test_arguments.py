"""In every format, what a guide lets through is read back as arguments that follow the tool's schema or grammar."""

import json
import logging
import os
import random
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from baton.guides import Guide
from baton.request.errors import InvalidRequest
from tests.guides.support import accepts, byte_level
from tests.guides.test_random_schemas import random_schema
from tests.support.models import tiny_llama
from tests.text.tools.families import FAMILIES, read, wandered, written

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "12"))
NOTATIONS = ["qwen", "llama3", "qwen-xml", "glm", "gemma4", "lfm2"]
every_notation = pytest.mark.parametrize("name", NOTATIONS)
QWEN = FAMILIES["qwen"]

PATCH_GRAMMAR = """\
start: "*** Begin Patch" LF file+ "*** End Patch" LF?

file: "*** Delete File: " path LF
    | "*** Add File: " path LF added+ // the new text
path: /(.+)/
added: "+" /(.*)/ LF -> line

%import common.LF
"""
PATCH = '*** Begin Patch\n*** Add File: a b.py\n+print("é\\n")\n+\n+\tpass\n*** End Patch\n'
NESTED_GRAMMAR = 'start: list\nlist: "(" (list | INT | "\\"" "a".."c" "\\n")~0..2 ")"\n%import common.INT\n%ignore " "'


def function(schema, name="f", **more):
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


def custom(syntax=None, definition=None):
    form = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}} if syntax else None
    return {"type": "custom", "custom": {"name": "weather", "format": form}}


def call_with(name: str, text: str) -> str:
    """A family's call of the custom tool."""
    family = FAMILIES[name]
    spelled = {"lfm2": json.dumps(text, ensure_ascii=False)}.get(name, text)
    if family.city.startswith('"'):
        spelled = json.dumps(text, ensure_ascii=False)
    call = re.split(r"\n?<\|?tool_call>(?=\s*(?:\S+ \"|<function=|call:)?now)|; |, now\(\)", family.two_calls)
    rest = call[1] if name == "lfm2" else ""
    return (
        (call[0] + rest).replace("city", "input").replace(f"'{family.city}'", family.city).replace(family.city, spelled)
    )


def hermes(arguments, name="f") -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@every_notation
def test_random_schemas(name):
    family, checked = FAMILIES[name], 0
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        schema = {"properties": {key: random_schema(chance, 2) for key in ("x", "y z")}, "required": ["x"]}
        schema["additionalProperties"] = chance.choice([False, {"type": ["string", "number"]}])
        plan = family.plan("required", parallel=False, tools=[function(schema, strict=True)])
        try:
            family.matcher(plan.guide)
        except InvalidRequest:
            continue
        text, whole = wandered(family, plan, seed, limit=300)
        if whole:
            ((_, arguments),) = read(plan, text).calls
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(arguments)), (seed, schema, text)
            checked += 1
    assert checked >= ROUNDS / 4


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, " a\n\n", " a\n\n"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "12", 12),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None of it", "None of it"),
        ({"type": ["string", "null"]}, "[12]", "[12]"),
        ({}, '["\\n</parameter>"]', ["\n</parameter>"]),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]}, "5", ValueError),
    ],
)
def test_a_value_without_quotes_gets_its_type_from_the_schema(schema, text, value):
    call = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    reply = written(FAMILIES["qwen-xml"], call, tools=[function({"properties": {"x": schema}})])
    assert (json.loads(reply.calls[0][1])["x"] if reply else ValueError) == value


@every_notation
@pytest.mark.parametrize(
    ("tool", "good", "bad"),
    [
        (custom("lark", PATCH_GRAMMAR), PATCH, PATCH.replace("+\n", "\n")),
        (custom("lark", "\ufeff" + PATCH_GRAMMAR.replace("\n", "\r\n")), PATCH.rstrip(), PATCH[4:]),
        (custom("lark", NESTED_GRAMMAR), '(12 ("b\n))', '(12 ("d\n))'),
        (custom("regex", r'(?i)say "[^"]+"\n\d'), 'SAY "a\\b"\n1', 'say ""\n1'),
        (custom(), 'any\n"thing" \\', None),
    ],
)
def test_a_custom_tools_input_follows_its_grammar_and_comes_back_raw(name, tool, good, bad):
    assert written(FAMILIES[name], call_with(name, good), tools=[tool]).calls == [["weather", good]]
    assert bad is None or written(FAMILIES[name], call_with(name, bad), tools=[tool]) is None
    if name == "lfm2":  # its templates write single quotes
        call = call_with(name, good).replace(json.dumps(good, ensure_ascii=False), repr(good))
        assert "input='" in call and written(FAMILIES[name], call, tools=[tool]).calls == [["weather", good]]


@every_notation
def test_whatever_a_model_picks_for_a_custom_tool_matches(name):
    grammar = 'start: ("a" /["\\\\\\t]{1,2}/ LF)~1..2 "é"?\n%import common.LF'
    plan = FAMILIES[name].plan("required", parallel=False, tools=[custom("lark", grammar)])
    for seed in range(4):
        ((_, text),) = read(plan, wandered(FAMILIES[name], plan, seed)[0]).calls
        assert accepts(Guide.grammar(grammar, tiny_llama()), byte_level().encode(text)), text


@pytest.mark.parametrize(
    "tool", [custom("lark", "start: missing"), custom("regex", "(a"), custom("lark", "start: %json {}")]
)
def test_a_custom_tool_with_a_broken_grammar_is_refused_by_its_name(tool):
    with pytest.raises(InvalidRequest, match="the tool 'weather' cannot be used"):
        QWEN.matcher(QWEN.plan(tools=[tool]).guide)


def test_any_custom_grammar_is_taken_or_gets_a_clear_error():
    chance = random.Random(0)
    for _ in range(150):
        syntax, text = chance.choice(
            [("lark", PATCH_GRAMMAR), ("lark", NESTED_GRAMMAR), ("regex", r"^(?!a)[b-\x7f\d]{2,}\p{L}|c$")]
        )
        at = chance.randrange(len(text))
        text = text[:at] + chance.choice(["", *'\\/"([{}])~&|^-*\n']) + text[at + chance.randrange(3) :]
        try:
            QWEN.matcher(QWEN.plan(tools=[custom(syntax, text)]).guide)
        except InvalidRequest as error:
            assert error.message.startswith("the tool 'weather' cannot be used: ")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Job(pydantic.BaseModel):
    tags: set[str]
    path: Path
    url: pydantic.HttpUrl
    price: pydantic.condecimal(ge=0, max_digits=5, decimal_places=2)
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    pair: tuple[int, str] = (0, "")
    by_size: dict[Literal["s", "m"], float] = {}
    matcher: re.Pattern | None = None


def test_a_tool_from_pydantic_is_held_to_all_that_can_be_enforced_and_the_rest_is_logged_once(caplog):
    tools = [function(Job.model_json_schema(), "job")]
    good = {"by_size": {"m": 1.5}, "pet": {"kind": "dog", "friend": {}}, "price": "1.25", "url": "https://a.test/b"}
    good |= {"path": "/a b", "tags": ["a", "b"], "pair": [1, "a"], "matcher": "a+"}
    with caplog.at_level(logging.WARNING):
        assert Job.model_validate_json(written(QWEN, hermes(good, "job"), tools=tools).calls[0][1])
        assert written(QWEN, hermes(good, "job"), tools=tools, choice="required")
    (message,) = caplog.messages
    assert all(word in message for word in ("'job'", "uniqueItems at #/properties/tags", "'path'", "'regex'"))
    for bad in ({"tags": [1]}, {"price": -1}, {"url": "a b"}, {"pet": {}}, {"by_size": {"l": 1}}, {"pair": [1]}):
        assert written(QWEN, hermes(good | bad, "job"), tools=tools) is None, bad
    with pytest.raises(InvalidRequest, match=r"the tool 'job'.* at #/properties/"):
        QWEN.matcher(QWEN.plan(tools=[function({}), function(Job.model_json_schema(), "job", strict=True)]).guide)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": {"anyOf": [{"not": {}}, {"type": "string"}]}}}, {"a": "x"}, {"a": 1}),
        ({"properties": {"a": {"type": "string", "pattern": "(?<!x)a", "maxLength": 2}}}, {"a": "b"}, {"a": "bbb"}),
        ({"properties": {"a": {"type": "integer", "enum": None}, "b": None}, "required": None}, {"b": 1}, {"a": "x"}),
        ({"properties": {"a": {"type": "integer", "nullable": True, "required": True}}}, {"a": None}, {"a": "x"}),
        ({"properties": {"a": {"$ref": "#/$defs/Missing"}, "b": {"type": "null"}}}, {"a": [1]}, {"b": 1}),
        ({"type": "OBJECT", "properties": {"a": {"type": "str"}}}, {"a": 1}, {"b": 1}),
        ({"type": "string"}, {"a": 1}, "a"),
        ({"properties": {"a": False}, "required": ["a"]}, {}, []),
    ],
)
def test_a_tool_that_is_not_strict_takes_what_generators_and_people_write(schema, good, bad):
    assert written(QWEN, hermes(good), tools=[function(schema)]).calls == [["f", json.dumps(good)]]
    assert written(QWEN, hermes(bad), tools=[function(schema)]) is None


def test_arguments_come_in_any_order_and_each_once():
    tools = [function({"properties": {name: {"type": "integer"} for name in "abc"}, "required": ["a", "b"]})]
    assert written(QWEN, hermes({"c": 1, "b": 2, "a": 3}), tools=tools)
    assert written(QWEN, hermes({"c": 1, "a": 3}), tools=tools) is None
    assert written(QWEN, hermes({"c": 1, "b": 2, "a": 3}).replace('"c"', '"a"'), tools=tools) is None


def test_a_thousand_tools():
    tools = [function({"properties": {f"a{number}": {"type": "integer"}}}, f"f{number}") for number in range(1000)]
    assert written(QWEN, hermes({"a999": 1}, "f999"), tools=tools).calls == [["f999", '{"a999": 1}']]
    assert written(QWEN, hermes({"a999": 1}, "f99"), tools=tools) is None
