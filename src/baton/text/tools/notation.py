"""How a format spells a call's arguments. The front end describes it, and an engine makes the grammar from it."""

import json
from typing import Any, Literal

import msgspec
from msgspec import Struct

from baton.request.generation import GuideSource

CUSTOM_ARGUMENT = "input"  # a model sees a custom tool as a function with this one string
INDENT = r"( |\n[ \t]{0,64})?"  # so little whitespace that a model cannot get stuck writing it
# Where a string has no quotes and may also be of one of these kinds, text that begins so is of that kind.
BARE_SCALARS = {
    "null": "null|None",
    "boolean": "true|True|false|False",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
BARE_OPENINGS = {"array": "[", "object": "{"}
_KINDS = frozenset({*BARE_SCALARS, *BARE_OPENINGS, "string"})
_KIND_OF_TYPE = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


class Notation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Arguments are `opening ONE (separator ONE)* closing`, each `before_key KEY after_key VALUE after_value`.

    Those six are in Lark, and left empty for JSON.

    | style  | values                                                                      |
    |--------|-----------------------------------------------------------------------------|
    | json   | JSON                                                                        |
    | python | JSON, and also Python's constants and single quotes                         |
    | fenced | JSON with bare keys, and strings as they are between two of `fence`         |
    | bare   | JSON, but an argument that is a string stands as it is; `fence` ends each   |
    """

    style: Literal["json", "python", "fenced", "bare"] = "json"
    indented: bool = False  # JSON may be spread over lines
    opening: str = ""
    separator: str = ""
    closing: str = ""
    before_key: str = ""
    after_key: str = ""
    after_value: str = ""
    key_end: str = ""  # the text at which a reader takes a key to end
    fence: str = ""
    fence_id: int | None = None  # if it is one token
    padding: str = ""  # may come before the fence, and is no part of the value


class Arguments(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a guide of the kind `arguments` holds."""

    tool: str
    notation: Notation = Notation()
    schema: Any = None
    strict: bool = False  # all of the schema is enforced, or it is refused
    given_up: bool = False  # the schema broke a limit, so any arguments will do
    text: GuideSource | None = None  # instead of a schema: the regex or grammar of a custom tool's input

    def source(self) -> GuideSource:
        return GuideSource("arguments", json.dumps(msgspec.to_builtins(self), separators=(",", ":")))


def kinds_of(parameters: Any, key: str | None) -> frozenset[str]:
    """The kinds of value that an argument may have, or more. No key means one that the schema does not list."""
    known: dict[tuple[int, bool], frozenset[str]] = {}

    def walk(schema: Any, inside: bool, depth: int) -> frozenset[str]:
        if not isinstance(schema, dict) or depth > 32:
            return _KINDS
        if (id(schema), inside) in known:
            return known[id(schema), inside]
        known[id(schema), inside] = _KINDS
        kinds = _own_kinds(schema) if inside else walk(_property(schema, key), True, depth + 1)
        for each in [*_listed(schema.get("allOf")), _followed(parameters, schema.get("$ref"))]:
            kinds &= walk(each, inside, depth + 1)
        for options in filter(None, (_listed(schema.get("anyOf")), _listed(schema.get("oneOf")))):
            kinds &= frozenset(kind for each in options for kind in walk(each, inside, depth + 1))
        known[id(schema), inside] = kinds
        return kinds

    return walk(parameters, False, 0) or _KINDS


def _own_kinds(schema: dict[str, Any]) -> frozenset[str]:
    names = _listed(schema.get("type")) or [schema.get("type")]
    names = ["number" if name == "integer" else name for name in names] + ["null"] * (schema.get("nullable") is True)
    kinds = frozenset(names) if all(isinstance(name, str) and name in _KINDS for name in names) else _KINDS
    if values := [schema["const"]] if "const" in schema else _listed(schema.get("enum")):
        kinds &= {_KIND_OF_TYPE.get(type(value), "number") for value in values}
    return kinds


def _property(schema: dict[str, Any], key: str | None) -> Any:
    if isinstance(listed := schema.get("properties"), dict) and key in listed:
        return listed[key]
    return None if "patternProperties" in schema else schema.get("additionalProperties")


def _followed(root: Any, reference: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    for key in reference.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
