"""Reads the keywords of draft 2020-12, and those of older drafts that mean nothing else there, into facts."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from baton.guides.schema.facts import ANYTHING, KINDS, NOTHING, Fact, Items, Members, Node
from baton.guides.schema.formats import FORMATS, NOT_REGULAR
from baton.guides.schema.references import References
from baton.guides.schema.strings import check_pattern

Schema = dict[str, Any]

_SIZES = {
    f"{end}{what}": (name, kind)
    for end, name in (("min", "least"), ("max", "most"))
    for what, kind in (("Length", "string"), ("Items", "array"), ("Properties", "object"))
}
_BOUNDS = {"minimum": "low", "exclusiveMinimum": "low", "maximum": "high", "exclusiveMaximum": "high"}
_ITEMS = ("prefixItems", "items", "additionalItems")
_MEMBERS = ("properties", "patternProperties", "additionalProperties")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_CONDITIONAL = ("anyOf", "oneOf", "if", "dependentSchemas", "dependencies", "contains", "$dynamicRef")
_KIND_OF_KEYWORD = (
    {keyword: kind for keyword, (_, kind) in _SIZES.items()}
    | dict.fromkeys([*_BOUNDS, "multipleOf"], "number")
    | dict.fromkeys(["pattern", "format"], "string")
    | dict.fromkeys([*_ITEMS, "contains", "uniqueItems", "unevaluatedItems"], "array")
    | dict.fromkeys([*_MEMBERS, *_DEPENDENCIES, "required", "propertyNames", "unevaluatedProperties"], "object")
    | {"discriminator": "object"}
)
_MALFORMED = "its value is malformed"


class SchemaReader:
    """`forgiving` also takes OpenAPI's `nullable`, and lists in `ignored` the formats that mean nothing here."""

    def __init__(self, root: Any, forgiving: bool) -> None:
        self._references = References(root)
        self._forgiving = forgiving
        self._nodes: dict[int, Node] = {}
        self._unread: list[tuple[Node, Schema, str]] = []
        self.ignored: list[str] = []
        self.root = self._node(root, "#")
        while self._unread:  # not by recursion, since a chain of references can be long
            self._read(*self._unread.pop())

    def _node(self, schema: Any, place: str) -> Node:
        if schema is False:
            return NOTHING
        if schema is True or schema is None or schema == {}:
            return ANYTHING
        if not isinstance(schema, dict):
            return Node([Fact("unknown", source=f"the schema at {place} (it is not an object)")])
        if id(schema) not in self._nodes:
            self._nodes[id(schema)] = Node()
            self._unread.append((self._nodes[id(schema)], schema, place))
        return self._nodes[id(schema)]

    def _read(self, node: Node, schema: Schema, place: str) -> None:
        for keyword, value in schema.items():
            if value is None and keyword != "const":  # generators write null for a keyword that is not set
                continue
            kind, source = _KIND_OF_KEYWORD.get(keyword), f"{keyword} at {place}"
            try:
                facts = list(self._facts(schema, keyword, value, place))
            except ValueError as error:
                facts, source = [Fact("unknown")], f"{source} ({error})"
            node.facts += [Fact(fact.name, fact.value, fact.kind or kind, source) for fact in facts]

    def _facts(self, schema: Schema, keyword: str, value: Any, place: str) -> Iterator[Fact]:
        here = f"{place}/{keyword}"
        match keyword, value:
            case "type", str() | list():
                names = [value] if isinstance(value, str) else value
                yield from _type([*names, "null"] if self._forgiving and schema.get("nullable") is True else names)
            case ("const", _) | ("enum", list()):
                yield _enum([value] if keyword == "const" else value, f"{keyword} at {place}")
            case "$ref" | "$dynamicRef", str():
                yield Fact("all", self._node(self._target(schema, keyword), value[:200]))
            case "allOf", list():
                yield from (Fact("all", node) for node in self._each(value, here))
            case "anyOf" | "oneOf", list():
                yield Fact(keyword[:3], self._each(value, here))
            case "not", _:
                yield Fact("not", self._node(value, here))
            case "if", _ if "then" in schema or "else" in schema:
                test, then, otherwise = (
                    self._node(schema.get(key), f"{place}/{key}") for key in ("if", "then", "else")
                )
                yield _choice(
                    f"if at {place}",
                    [Fact("all", test), Fact("all", then)],
                    [Fact("not", test), Fact("all", otherwise)],
                )
            case "type" | "enum" | "$ref" | "$dynamicRef" | "allOf" | "anyOf" | "oneOf", _:
                raise ValueError(_MALFORMED)
            case "$recursiveRef", _:
                raise ValueError("it is of an older draft")
            case _ if keyword in _SIZES:
                if not _is_number(value) or value < 0 or value != int(value):
                    raise ValueError(_MALFORMED)
                yield Fact(_SIZES[keyword][0], int(value))
        match _KIND_OF_KEYWORD.get(keyword) if keyword not in _SIZES else None:
            case "number":
                yield from _number(schema, keyword, value)
            case "string":
                yield from self._string(keyword, value, place)
            case "array":
                yield from self._array(schema, keyword, value, place)
            case "object":
                yield from self._object(schema, keyword, value, place)

    def _string(self, keyword: str, value: Any, place: str) -> Iterator[Fact]:
        if not isinstance(value, str):
            raise ValueError(_MALFORMED)
        if keyword == "pattern":
            yield Fact("like", check_pattern(value))
        elif value in FORMATS:
            yield Fact("format", value)
        elif value in NOT_REGULAR:
            raise ValueError(f"no grammar describes {value!r}")
        elif self._forgiving:
            self.ignored.append(f"format at {place} ({value[:40]!r} is not known)")

    def _array(self, schema: Schema, keyword: str, value: Any, place: str) -> Iterator[Fact]:
        here = f"{place}/{keyword}"
        match keyword, value:
            case "uniqueItems", bool():
                yield from [Fact("unique")] * value
            case "contains", _:
                least = schema.get("minContains", 1)
                if "maxContains" in schema or not _is_number(least):
                    raise ValueError("only a least number of items can be counted")
                yield from [Fact("contains", (self._node(value, here), int(least)))] * (least >= 1)
            case "prefixItems" | "items", list():
                yield Fact("items", Items(self._each(value, here)))
            case "items", _:
                yield Fact("items", Items((ANYTHING,) * _length(schema.get("prefixItems")), self._node(value, here)))
            case "additionalItems", _:
                if isinstance(schema.get("items"), list):
                    yield Fact("items", Items((ANYTHING,) * len(schema["items"]), self._node(value, here)))
            case "unevaluatedItems", _:
                if (schemas := self._evaluating(schema, keyword, "items")) is not None:
                    first = max(_length(each.get("prefixItems")) for each in schemas)
                    yield Fact("items", Items((ANYTHING,) * first, self._node(value, here)))
            case _:
                raise ValueError(_MALFORMED)

    def _object(self, schema: Schema, keyword: str, value: Any, place: str) -> Iterator[Fact]:
        here = f"{place}/{keyword}"
        match keyword, value:
            case "properties", dict():
                yield Fact("members", Members({key: self._node(each, f"{here}/{key}") for key, each in value.items()}))
            case "patternProperties", dict():
                patterns = [(check_pattern(key), self._node(each, f"{here}/{key}")) for key, each in value.items()]
                yield Fact("members", Members({}, tuple(patterns)))
            case "additionalProperties", _:
                yield self._others([schema], self._node(value, here))
            case "unevaluatedProperties", _:
                if (schemas := self._evaluating(schema, keyword, "additionalProperties")) is not None:
                    yield self._others(schemas, self._node(value, here))
            case "required", _:
                yield from _required(value) if value is not False else ()
            case "propertyNames", _:
                yield Fact("names", self._node(value, here))
            case "discriminator", {"propertyName": str(name)} if "oneOf" in schema:
                yield Fact("has", name)  # pydantic needs the tag even where it has a default
            case "discriminator", _:
                pass
            case _, dict() if keyword in _DEPENDENCIES:
                for key, needs in value.items():
                    then = _required(needs) if isinstance(needs, list) else [Fact("all", self._node(needs, here))]
                    absent = Fact("members", Members({key: NOTHING}))
                    present = Node([Fact("has", key, source=f"{key[:40]!r} in {keyword} at {place}")])
                    yield _choice(f"{keyword} at {place}", [absent], [Fact("all", present), *then])
            case _:
                raise ValueError(_MALFORMED)

    def _each(self, schemas: list[Any], place: str) -> tuple[Node, ...]:
        return tuple(self._node(schema, f"{place}/{index}") for index, schema in enumerate(schemas))

    def _target(self, schema: Schema, keyword: str) -> Any:
        try:
            return self._references.find(schema, keyword)
        except LookupError:
            raise ValueError(f"{schema[keyword][:200]!r} is not one place in the schema") from None

    def _others(self, schemas: list[Schema], others: Node) -> Fact:
        """`others` holds for each key that none of the schemas lists."""
        named, patterns = (
            [key for schema in schemas if isinstance(schema.get(keyword), dict) for key in schema[keyword]]
            for keyword in ("properties", "patternProperties")
        )
        covered = tuple((check_pattern(pattern), ANYTHING) for pattern in patterns)
        return Fact("members", Members(dict.fromkeys(named, ANYTHING), covered, others))

    def _evaluating(self, schema: Schema, keyword: str, catch_all: str) -> list[Schema] | None:
        """The schemas that always apply where this one does. None if they leave nothing for `keyword`."""
        schemas = [schema]
        for each in schemas:
            inner = [*each["allOf"]] if isinstance(each.get("allOf"), list) else []
            inner += [self._target(each, "$ref")] if isinstance(each.get("$ref"), str) else []
            schemas += [one for one in inner if isinstance(one, dict) and not any(one is seen for seen in schemas)]
        rest_is_covered = any(isinstance(each.get(catch_all), dict | bool) for each in schemas)
        if schema[keyword] in (True, {}) or rest_is_covered or any(keyword in each for each in schemas[1:]):
            return None
        if any(other in each for each in schemas for other in _CONDITIONAL):
            raise ValueError("what counts as evaluated depends on the value")
        return schemas


def _type(names: list[Any]) -> Iterator[Fact]:
    if unknown := [name for name in names if name not in (*KINDS, "integer")]:
        raise ValueError(f"{unknown[0]!r:.200} is not one of {', '.join(KINDS)} and integer")
    yield Fact("kinds", frozenset("number" if name == "integer" else name for name in names))
    if "integer" in names and "number" not in names:
        yield Fact("whole", True, "number")


def _enum(values: list[Any], source: str) -> Fact:
    """An array or an object is described by its parts."""
    scalars: dict[str, dict[Any, None]] = {}
    options = []
    for value in values:
        if isinstance(value, list):
            items = Items(tuple(Node([_enum([item], source)]) for item in value))
            facts = [Fact("items", items), Fact("least", len(value)), Fact("most", len(value))]
            options.append([Fact("kinds", frozenset(["array"])), *facts])
        elif isinstance(value, dict):
            members = Members({key: Node([_enum([item], source)]) for key, item in value.items()})
            facts = [Fact("members", members), *_required(list(value)), Fact("most", len(value))]
            options.append([Fact("kinds", frozenset(["object"])), *facts])
        elif _is_number(value):
            scalars.setdefault("number", {})[value] = None
        else:
            kind = "null" if value is None else "boolean" if isinstance(value, bool) else "string"
            if isinstance(value, float):
                raise ValueError(f"{value} is not JSON")
            scalars.setdefault(kind, {})[value] = None
    plain = Fact("enum", scalars, source=source)
    return _choice(source, [plain], *options) if options else plain


def _number(schema: Schema, keyword: str, value: Any) -> Iterator[Fact]:
    if isinstance(value, bool) and keyword.startswith("exclusive"):
        return  # in draft 4 it says how to take the bound beside it
    if not _is_number(value) or (keyword == "multipleOf" and value < 1e-15):
        raise ValueError(_MALFORMED)
    if keyword == "multipleOf":
        yield Fact("step", Fraction(str(value)))
    else:
        exclusive = keyword.startswith("exclusive") or schema.get(f"exclusive{keyword.title()}") is True
        yield Fact(_BOUNDS[keyword], (value, exclusive))


def _required(keys: Any) -> list[Fact]:
    if not (isinstance(keys, list) and all(isinstance(key, str) for key in keys)):
        raise ValueError(_MALFORMED)
    return [Fact("has", key) for key in keys]


def _choice(source: str, *options: list[Fact]) -> Fact:
    nodes = tuple(Node([fact._replace(source=source) for fact in option]) for option in options)
    return Fact("any", nodes, source=source)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list) else 0
