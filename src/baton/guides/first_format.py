"""How a JSON Schema is read in a pickled guide of format 1, which must go on allowing the same tokens.

It is prepared for llguidance's own translation, which keeps properties in order and lets digits run on.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from baton.request.generation import GuideSource

Schema = dict[str, Any]

# One optional space after each separator and no other whitespace, so a model cannot loop on it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Without \u a character has one spelling. With it, "\u0061" passes as an unlisted key, and escapes the schema of "a".
_ESCAPES = {"json_allowed_escapes": '"\\bfnrt'}
# But without \u, llguidance drops a control character from a constant or pattern. In JSON text, one looks like this.
_MAY_NEED_U = re.compile(r"\\[uUxvac0]|\x7f")

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}  # which way each faces
_EXACT = 2**53  # llguidance holds numbers as doubles

# Values at which a keyword that llguidance lacks rules nothing out.
_VACUOUS: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "not": [False],
    "propertyNames": [True, {}, {"type": "string"}],
    "unevaluatedItems": [True, {}],
    "unevaluatedProperties": [True, {}],
    "dependentRequired": [{}],
    "dependentSchemas": [{}],
}
# Keywords that mean something only beside one of these others.
_NEEDS = {
    "then": ["if"],
    "else": ["if"],
    "if": ["then", "else"],
    "minContains": ["contains"],
    "maxContains": ["contains"],
}

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_REAL_DAY = rf"^(\d{{4}}-(0[13-9]|1[0-2]|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"


def as_grammar(source: GuideSource) -> GuideSource:
    schema = _enforceable_schema(source.text.removeprefix("\ufeff"))
    return GuideSource("grammar", f"start: %json {json.dumps(schema)}")


def _enforceable_schema(text: str) -> Schema:
    """Raises `ValueError`. What comes back accepts no instance that the original rejects."""
    schema = json.loads(text, parse_constant=_refuse_constant)
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    if not isinstance(schema, dict):
        raise ValueError("it must be a JSON object")
    subschemas = list(_subschemas(schema))
    one_document = not any("$id" in subschema for subschema in subschemas[1:])  # so that "#" is the root everywhere
    for subschema in subschemas:
        _prepare(subschema)
        if one_document:
            _split_tagged_union(subschema, schema)
        subschema.pop("discriminator", None)  # only a hint, but llguidance refuses a recursive union beside it
    needs_u = _MAY_NEED_U.search(json.dumps(schema, ensure_ascii=False))
    return {**schema, "x-guidance": _LAYOUT if needs_u else _LAYOUT | _ESCAPES}


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _subschemas(schema: Any) -> Iterator[Schema]:
    """`schema` itself comes first. It may also be a list of schemas."""
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword in _HOLD_SCHEMAS:
            yield from _subschemas(schema.get(keyword))
        for keyword in _HOLD_NAMED_SCHEMAS:
            if isinstance(named := schema.get(keyword), dict):
                yield from _subschemas(list(named.values()))


def _prepare(schema: Schema) -> None:
    schema.pop("$schema", None)  # under an older draft, llguidance would skip newer keywords in silence
    _drop_vacuous_keywords(schema)
    _keep_numbers_exact(schema)
    _refuse_counting_unlisted_keys(schema)
    if schema.get("format") in ("date", "date-time"):
        schema.setdefault("pattern", _REAL_DAY)  # llguidance gives every February 29 days


def _split_tagged_union(schema: Schema, root: Schema) -> None:
    """A `oneOf` of objects that differ in a required constant is an `anyOf`.

    Pydantic writes discriminated unions so, and llguidance does not look through their references.
    """
    branches = schema.get("oneOf")
    if not (isinstance(branches, list) and branches) or "anyOf" in schema:
        return
    objects = [_followed(branch, root) for branch in branches]
    if not all(isinstance(each, dict) and each.get("type") == "object" for each in objects):
        return
    match schema:
        case {"discriminator": {"propertyName": str(name)}}:  # pydantic needs it even where it has a default
            for each in objects:
                if isinstance(required := each.setdefault("required", []), list) and name not in required:
                    required.append(name)
    tags = [_tags(each) for each in objects]
    for name in tags[0]:
        values = [value for tag in tags for value in tag.get(name, ())]
        if all(name in tag for tag in tags) and len(set(values)) == len(values):
            schema["anyOf"] = schema.pop("oneOf")
            return


def _followed(branch: Any, root: Schema) -> Any:
    match branch:
        case {"$ref": str(reference)} if reference.startswith("#/") and not {"~", "%"} & set(reference):
            branch = root
            for key in reference.split("/")[1:]:
                branch = branch.get(key) if isinstance(branch, dict) else None
    return branch


def _tags(schema: Schema) -> dict[str, list[Any]]:
    """The required properties that are limited to a few plain values, with those values."""
    properties, required = schema.get("properties"), schema.get("required")
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return {}
    tags = {}
    for name in map(str, required):
        match properties.get(name):
            case {"const": str() | int() as value}:
                tags[name] = [value]
            case {"enum": list(values)} if all(isinstance(value, str | int) for value in values):
                tags[name] = values
    return tags


def _drop_vacuous_keywords(schema: Schema) -> None:
    for keyword, values in _VACUOUS.items():
        if keyword in schema and schema[keyword] in values:
            del schema[keyword]
    for keyword, partners in _NEEDS.items():
        if not any(partner in schema for partner in partners):
            schema.pop(keyword, None)


def _keep_numbers_exact(schema: Schema) -> None:
    for keyword in _COUNTS:
        if isinstance(count := schema.get(keyword), float) and count.is_integer():
            schema[keyword] = int(count)
    for keyword, direction in _BOUNDS.items():
        if isinstance(bound := schema.get(keyword), int | float) and abs(bound) > _EXACT:
            if bound * direction < 0:
                raise ValueError(f"{keyword} cannot be enforced beyond 2^53")
            schema[keyword] = _EXACT * direction  # a bound such as that of an int64 is only made tighter
    for keyword in ("const", "enum"):
        if _holds_inexact_integer(schema.get(keyword)):
            raise ValueError(f"{keyword} cannot be enforced for an integer beyond 2^53")


def _holds_inexact_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT


def _refuse_counting_unlisted_keys(schema: Schema) -> None:
    least, required = schema.get("minProperties"), schema.get("required", [])
    if isinstance(least, int) and isinstance(required, list) and least > len(required) + 1:
        raise ValueError("minProperties cannot be enforced for two or more keys beyond `required`: they could repeat")
