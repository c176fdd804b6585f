"""Random schemas against the `jsonschema` library: a guide allows exactly the valid values, or refuses the schema."""

import itertools
import json
import os
import random

import jsonschema
import pytest

from baton.guides.schema import to_lark
from baton.guides.schema.facts import Fact
from baton.guides.schema.numbers import Numbers
from baton.guides.terminals import matches
from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource
from baton.text.tools.notation import Arguments
from tests.guides.support import accepts, byte_level, engine_guides, text_of, wander

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "120"))
KEYS = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, -3, 2.5, 12, "", "a", "ab", 'b\n"', "12"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b$", "a|b", r"^\d+$", '["\\n]', "^(?!a)", "^(a|$)", "^.{2}$"]


def random_value(chance, depth=2):
    match chance.randrange(4) if depth else 0:
        case 2:
            return [random_value(chance, depth - 1) for _ in range(chance.randrange(3))]
        case 3:
            return {key: random_value(chance, depth - 1) for key in chance.sample(KEYS, chance.randrange(3))}
    return chance.choice(SCALARS)


def random_schema(chance, depth=3):
    if not depth or chance.random() < 0.1:
        return chance.choice([True, False, {"type": chance.choice(TYPES)}, {"const": chance.choice(SCALARS)}])

    def inner():
        return random_schema(chance, depth - 1)

    def keys():
        return chance.sample(KEYS, chance.randint(1, 2))

    sizes = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")]
    makers = {
        "type": lambda: chance.sample(TYPES, chance.randint(1, 3)),
        "enum": lambda: [random_value(chance, 1) for _ in range(3)],
        "multipleOf": lambda: chance.choice([1, 3]),
        "pattern": lambda: chance.choice(PATTERNS),
        "uniqueItems": lambda: True,
        "required": keys,
        "dependentRequired": lambda: {chance.choice(KEYS): keys()},
        "patternProperties": lambda: {chance.choice(PATTERNS[:3]): inner()},
        **dict.fromkeys(["properties", "dependentSchemas"], lambda: {key: inner() for key in keys()}),
        **dict.fromkeys(sizes, lambda: chance.randrange(3)),
        **dict.fromkeys(["minimum", "exclusiveMinimum", "maximum"], lambda: chance.choice([0, 1, -3, 2.5])),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [inner(), inner()]),
        **dict.fromkeys(["not", "if", "then", "else", "items", "contains", "propertyNames"], inner),
        **dict.fromkeys(["additionalProperties", "unevaluatedProperties"], inner),
    }
    favoured = [*makers, *["type", "properties", "oneOf", "not", "required", "additionalProperties"] * 2]
    return {keyword: makers[keyword]() for keyword in chance.choices(favoured, k=chance.randint(1, 4))}


def spellings(value):
    """With the keys of each object in every order."""
    if isinstance(value, list):
        return [f"[{', '.join(items)}]" for items in itertools.product(*map(spellings, value))]
    if not isinstance(value, dict):
        return [json.dumps(value)]
    members = [[f'"{key}": {text}' for text in spellings(item)] for key, item in value.items()]
    return [f"{{{', '.join(each)}}}" for one in itertools.product(*members) for each in itertools.permutations(one)]


def test_a_guide_allows_exactly_the_valid_values():
    tokenizer, compiled = byte_level(), 0
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        schema = random_schema(chance)
        validator, values = jsonschema.Draft202012Validator(schema), [random_value(chance) for _ in range(25)]
        try:
            matcher = engine_guides(tokenizer).matcher(GuideSource("json_schema", json.dumps(schema)))
        except InvalidRequest as error:
            assert "cannot be enforced" in error.message or not any(map(validator.is_valid, values)), (schema, error)
            continue
        compiled += 1
        for value in values:
            taken = any(accepts(matcher.copy(), tokenizer.encode(text)) for text in spellings(value))
            assert taken == validator.is_valid(value), (seed, schema, value)
        token_ids = wander(matcher, tokenizer, seed, liked='"}]ab', limit=300)
        assert not matcher.ended or validator.is_valid(json.loads(text_of(tokenizer, token_ids))), (seed, schema)
    assert compiled > ROUNDS * 0.7


def test_a_tool_that_is_not_strict_is_never_refused_and_takes_every_valid_value():
    tokenizer = byte_level()
    for seed in range(ROUNDS // 2):
        chance = random.Random(seed)
        schema = {"properties": {"x": random_schema(chance)}}
        validator = jsonschema.Draft202012Validator(schema)
        matcher = engine_guides(tokenizer).matcher(Arguments(tool="f", schema=schema).source())
        for value in filter(validator.is_valid, ({"x": random_value(chance)} for _ in range(15))):
            assert any(accepts(matcher.copy(), tokenizer.encode(text)) for text in spellings(value)), (schema, value)


def test_a_malformed_schema_is_a_clear_error_and_a_tool_takes_it():
    keywords = ["$ref", "$id", "$anchor", "$defs", "format", "discriminator", "dependencies", "minContains", "const"]
    for seed in range(ROUNDS * 2):
        chance = random.Random(seed)
        junk = [random_value(chance), 1e308, -(10**30), 1e-320, "#", "#/0", "//[", "(", "\\", [[]], {"a": [{}]}]
        schema = {"type": "object", "properties": {"x": (inner := {"title": "x", "allOf": [random_schema(chance)]})}}
        for keyword in chance.sample([*keywords, *jsonschema.Draft202012Validator.VALIDATORS], 3):
            inner[keyword] = chance.choice(junk)
        engine_guides(byte_level()).matcher(Arguments(tool="f", schema=schema).source())
        try:
            to_lark(schema)
        except ValueError as error:
            assert str(error).startswith(("it ", "no value")) or "cannot be enforced" in str(error), (schema, error)


@pytest.mark.parametrize("seed", range(15))
def test_a_range_of_numbers_holds_what_lies_between_its_bounds(seed):
    chance = random.Random(seed)

    def number():
        return round(chance.uniform(-1, 1) * 10 ** chance.randrange(4), chance.randrange(4)) + 0.0

    low, high = sorted([number(), number()])
    terminal = Numbers((Fact("low", (low, False)), Fact("high", (high + 0.001, True)))).terminal()
    for value in [low, high, round(low - 0.001, 3), round(high + 0.002, 3), *(number() for _ in range(60))]:
        assert matches(terminal, str(value)) == (low <= value < high + 0.001), (low, high, value)
