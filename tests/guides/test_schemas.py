"""A JSON Schema is enforced whole, or refused by the keyword at fault."""

import copy
import json
import re
from pathlib import Path

import jsonschema
import pytest

from baton.guides import Guide
from baton.request.generation import GuideSource
from tests.guides.support import accepts, byte_level, engine_guides, text_of, wander
from tests.support.models import tiny_llama

SUITE = Path(__file__).parents[3] / "shared" / "data" / "json-schema-suite.json"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
TREE = {
    "$defs": {
        "Leaf": {"type": "object", "properties": {"kind": {"const": "leaf"}}},
        "Node": {
            "type": "object",
            "properties": {
                "kind": {"const": "node"},
                "weight": {"type": "number", "exclusiveMinimum": 0, "maximum": 2.5},
                "code": {"type": ["string", "null"], "pattern": "^[a-f]{2,4}$"},
                "children": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
            },
            "required": ["kind", "weight", "code"],
            "additionalProperties": False,
        },
    },
    "oneOf": [{"$ref": "#/$defs/Leaf"}, {"$ref": "#/$defs/Node"}],
    "discriminator": {"propertyName": "kind"},
}


def matches(schema, text: str) -> bool:
    return accepts(Guide.json_schema(schema, tiny_llama()), byte_level().encode(text))


@pytest.mark.skipif(not SUITE.exists(), reason="needs the JSON Schema Test Suite beside the repository")
def test_the_json_schema_test_suite():
    compiled = accepted = 0
    for group in json.loads(SUITE.read_text()):
        try:
            guide = Guide.json_schema(group["schema"], tiny_llama())
        except ValueError:
            continue
        compiled += 1
        for case in group["tests"]:
            taken = accepts(copy.copy(guide), byte_level().encode(json.dumps(case["data"], ensure_ascii=False)))
            assert case["valid"] or not taken, (group["schema"], case["data"])
            accepted += taken
    print(f"{compiled} schemas compiled, {accepted} valid instances accepted")
    assert compiled >= 280 and accepted >= 550


@pytest.mark.parametrize("seed", range(30))
def test_whatever_a_model_picks_is_valid(seed):
    matcher = engine_guides(byte_level()).matcher(GuideSource("json_schema", json.dumps(TREE)))
    jsonschema.validate(json.loads(text_of(byte_level(), wander(matcher, byte_level(), seed))), TREE)


def test_whitespace_is_one_optional_space_after_a_separator():
    assert matches({}, '{"a": [1, 2], "b": {}}') and matches({}, '{"a":[1,2],"b":{}}')
    unbounded = {"x-guidance": {"whitespace_flexible": True, "whitespace_pattern": r"\s+"}}
    for text in ('{"a":  1}', '{ "a": 1}', '{"a":\n1}', " 1", "[1] ", "[1 , 2]"):
        assert not matches(unbounded, text), text


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"a": {"items": {"not": {"multipleOf": 3}}}}}, "multipleOf at #/properties/a/items/not"),
        ({"contains": {"const": 1}, "maxContains": 2}, "contains"),
        ({"anyOf": [{"properties": {"a": {}}}, {}], "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"oneOf": [{}, {}], "x-guidance": {"coerce_one_of": True, "lenient": True}}, "no value"),
        ({"not": {"additionalProperties": False}}, "additionalProperties"),
        ({"type": "string", "format": "regex"}, "format"),
        ({"pattern": "(?<=a)b"}, "look-behind"),
        ({"pattern": r"(a)\1"}, "pattern"),
        ({"type": "integer", "multipleOf": 0.123456789}, "multipleOf"),
        ({"type": "str"}, "type"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"allOf": [{"$ref": "#"}]}, "refers to itself"),
        ({"$ref": "other.json"}, "$ref"),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"const": float("nan")}, "NaN"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named(schema, keyword):
    with pytest.raises(ValueError, match=rf"cannot be used: .*{re.escape(keyword)}"):
        Guide.json_schema(schema, tiny_llama())


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": False}, "[1, 1]", "1"),
        ({"propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}}, '{"a": null}', '{"a": 1}'),
        ({"properties": {"not": {"type": "null"}, "then": {"type": "null"}}}, '{"not": null}', '{"then": 1}'),
        ({"const": {"uniqueItems": False}}, '{"uniqueItems": false}', "{}"),
        ({"properties": {"\n": {"type": "null"}}}, r'{"\n": null}', r'{"\u000a": 1}'),
        ({"properties": {"a": {"type": "null"}}}, '{"a": null}', r'{"\u0061": 1}'),
        ({"properties": {"/": {"type": "null"}}}, '{"/": null}', r'{"\/": 1}'),
        ({"properties": {'"': {"type": "null"}}}, r'{"\"": null}', r'{"\u0022": 1}'),
        ({"patternProperties": {"^a": {"type": "null"}}}, '{"ab": null, "b": 1}', r'{"\u0061b": 1}'),
        ({"const": "a\x1bb"}, r'"a\u001bb"', '"ab"'),
        ({"enum": ["a\x7fb"]}, r'"a\u007fb"', '"ab"'),
        ({"pattern": r"^a\x1bb$"}, r'"a\u001bb"', '"ab"'),
        ({"pattern": r"^a\vb$"}, r'"a\u000bb"', '"ab"'),
        ({"pattern": r"^a\sb$"}, r'"a\tb"', '"ab"'),
        ({"maxLength": 2.0}, '"ab"', '"abc"'),
        ({"$schema": DRAFT_7, "prefixItems": [{"type": "string"}]}, '["a"]', "[1]"),
        ({"$schema": DRAFT_7, "items": [{"type": "string"}], "additionalItems": False}, '["a"]', '["a", 1]'),
        ({"$schema": DRAFT_7, "definitions": {"n": {"type": "null"}}, "$ref": "#/definitions/n"}, "null", "1"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-123456789012", str(2**63)),
        ({"type": "number", "maximum": 1.7976931348623157e308}, "1.5", "1e999"),
        ({"items": {"not": {"const": 1}}}, "[0.5, 2]", "[1.0]"),
        ({"if": {"type": "integer"}, "then": {"minimum": 1}}, "0.5", "0"),
        ({"contains": {"const": 1}}, "[2, 1, 3]", "[2, 3]"),
        ({"propertyNames": {"maxLength": 2}}, '{"ab": 1}', '{"abc": 1}'),
        ({"$schema": DRAFT_7, "dependencies": {"a": ["b"]}}, '{"a": 1, "b": 2}', '{"a": 1}'),
        ({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, '{"a": 1}', '{"b": 1}'),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, '{"b": 1}', '{"a": 1, "b": 1}'),
        ({"items": {"enum": ["a", "b", 1]}, "uniqueItems": True}, '["b", 1, "a"]', '["a", "a"]'),
        ({"pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+$"}, '"a.b"', '"a..b"'),
        ({"pattern": r"^(?=.*\d)[^\"]{2,}$"}, r'"a\t1"', r'"a\"1"'),
        ({"type": "string", "format": "colour", "maxLength": None}, '"a"', "1"),
        ({"format": "uri-reference"}, '"../a?b#c"', '"a b"'),
        ({"format": "ipv6"}, '"1::f:2"', '"1::2::3"'),
        ({"enum": [[2**53 + 1]]}, f"[{2**53 + 1}]", f"[{2**53}]"),
        ({"minimum": 2**53 + 1}, str(2**53 + 1), str(2**53)),
        ({"minimum": 1, "exclusiveMinimum": True}, "1.5", "1"),
        ({"exclusiveMaximum": 1}, "0.9999", "0.99999999999999999"),
        ({"multipleOf": 0.01}, "-1.25", "1.255"),
        ({"type": "integer", "multipleOf": 7, "maximum": 20}, "14", "21"),
        ({"multipleOf": 0.25, "minimum": 0, "maximum": 1}, "0.5", "0.6"),
        ({"type": "integer", "multipleOf": 86400, "minimum": 1}, "172800", "0"),
        ({"minimum": 0, "maximum": 1}, "0." + "3" * 17, "0." + "3" * 18),
        ({"type": "integer"}, "1" * 20, "1" * 21),
        ({"type": "number"}, "1.5e-07", "1e1000"),
        ({"properties": {"a": {}, "b": {}}, "additionalProperties": False}, '{"b": 1, "a": 1}', '{"a": 1, "a": 1}'),
        ({"required": ["a", "b"], "properties": {"c": {}}}, '{"a": 1, "c": 1, "b": 1}', '{"b": 1, "a": 1}'),
        ({"format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"format": "date"}, '"2023-12-31"', '"1900-02-29"'),
        ({"format": "date-time"}, '"2000-02-29T10:00:00Z"', '"2100-02-29T10:00:00Z"'),
    ],
)
def test_schemas_as_generators_write_them(schema, good, bad):
    assert matches(schema, good) and not matches(schema, bad)


def test_two_thousand_optional_properties():
    properties = {f"key{number}": {"type": ["integer", "string"][number % 2]} for number in range(2000)}
    guide = Guide.json_schema({"properties": properties, "additionalProperties": False}, tiny_llama())
    for text, valid in [
        ('{"key2": 1, "key1": "a", "key700": 2, "key1999": "b"}', True),
        ('{"key1999": 1}', False),
        ('{"key700": 1, "key700": 1}', False),
    ]:
        assert accepts(copy.copy(guide), byte_level().encode(text)) == valid
