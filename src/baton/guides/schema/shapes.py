"""The logic of schemas: each becomes, for each kind of value, a list of shapes of which one must hold."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations

from baton.guides.schema import strings
from baton.guides.schema.facts import (
    ANYTHING,
    KINDS,
    NOTHING,
    Fact,
    Items,
    Members,
    Node,
    Shape,
    Term,
    size_of,
    term_of,
    values_of,
)
from baton.guides.schema.numbers import Numbers

MAX_SHAPES = 512  # that one keyword may multiply a schema's alternatives to
_MAX_KEY_CLASSES = 64
_ALWAYS: list[Shape] = [()]


class SelfReference(ValueError):
    """A schema needs itself for the same value."""


@dataclass
class KeyClass:
    """The unlisted keys that match the same patterns, and what holds for their values."""

    keys: Shape
    term: Term


class Shapes:
    def __init__(self) -> None:
        self._known: dict[tuple[Node, str, bool], list[Shape] | None] = {}  # None while it is being worked out
        self._possible: dict[Term, bool] = {}
        self._opposites: dict[Node, Node] = {ANYTHING: NOTHING, NOTHING: ANYTHING}

    def of(self, term: Term, kind: str) -> list[Shape]:
        """Only those that some value has."""
        shapes = _ALWAYS
        for node in term:
            shapes = self._both(shapes, self._expand(node, kind, True), kind, "allOf")
        settled = (each for shape in shapes for each in self._without_strays(shape))
        return [shape for shape in settled if self._has_values(shape, kind)]

    def possible(self, term: Term) -> bool:
        """Where that hangs on the term itself, the answer is yes."""
        if term not in self._possible:
            self._possible[term] = True
            try:
                self._possible[term] = any(self.of(term, kind) for kind in KINDS)
            except SelfReference:
                del self._possible[term]
                return True
        return self._possible[term]

    def item(self, shape: Shape, index: int) -> Term:
        return term_of(
            each.first[index] if index < len(each.first) else each.rest for each in values_of(shape, "items")
        )

    def array_size(self, shape: Shape) -> tuple[int, int | None, int]:
        """The least and most items, and how many at the front have schemas of their own."""
        least, most = size_of(shape)
        first = max((len(each.first) for each in values_of(shape, "items")), default=0)
        for index in range(first + 1 if most is None else min(first + 1, most)):
            if not self.possible(self.item(shape, index)):
                return least, index, index
        return least, most, first if most is None else min(first, most)

    def keys(self, shape: Shape) -> list[str]:
        """Those that the shape mentions, in the schema's order."""
        named = [key for members in values_of(shape, "members") for key in members.named]
        allowed = [key for each in self._key_shapes(shape) for key in strings.listed_strings(each) or ()]
        return list(dict.fromkeys([*named, *values_of(shape, "has"), *allowed]))

    def member(self, shape: Shape, key: str) -> Term:
        if values_of(shape, "names") and not any(strings.is_string_of(key, each) for each in self._key_shapes(shape)):
            return (NOTHING,)
        return term_of(node for members in values_of(shape, "members") for node in _applying(members, key))

    def key_classes(self, shape: Shape) -> list[KeyClass]:
        """Raises `ValueError` if there are too many."""
        every = values_of(shape, "members")
        unlisted = Fact("except", self.keys(shape))
        classes = [(*each, unlisted) for each in self._key_shapes(shape) if strings.listed_strings(each) is None]
        found = [(keys, frozenset[str]()) for keys in classes]
        for pattern in dict.fromkeys(pattern for members in every for pattern, _ in members.patterns):
            like = [((*keys, Fact("like", pattern)), matched | {pattern}) for keys, matched in found]
            unlike = [((*keys, Fact("unlike", pattern)), matched) for keys, matched in found]
            found = [(keys, matched) for keys, matched in like + unlike if strings.has_strings(keys)]
            if len(found) > _MAX_KEY_CLASSES:
                raise ValueError("its patterns overlap in too many ways")
        result = []
        for keys, matched in found:
            nodes = ([node for pattern, node in each.patterns if pattern in matched] or [each.others] for each in every)
            if self.possible(term := term_of(node for some in nodes for node in some)):
                result.append(KeyClass(keys, term))
        return result

    def _key_shapes(self, shape: Shape) -> list[Shape]:
        names = term_of(values_of(shape, "names"))
        return self.of(names, "string") if names else _ALWAYS

    def _is_open(self, shape: Shape) -> bool:
        try:
            return bool(self.key_classes(shape))
        except ValueError:
            return True

    def _has_values(self, shape: Shape, kind: str) -> bool:
        """It may say yes wrongly, but never no."""
        if kind == "number":
            return not shape or Numbers(shape).exist()
        if kind == "string":
            try:
                return strings.has_strings(shape)
            except ValueError:
                return True
        if kind == "array":
            least, most, first = self.array_size(shape)
            for node, count in values_of(shape, "contains"):
                least = max(least, count)
                if not any(self.possible(term_of([*self.item(shape, index), node])) for index in range(first + 1)):
                    return False
            return least <= min(strings.MAX_REPEATS, least if most is None else most)
        if kind == "object":
            (least, most), required = size_of(shape), dict.fromkeys(values_of(shape, "has"))
            if most is not None and max(least, len(required)) > most:
                return False
            if not all(self.possible(self.member(shape, key)) for key in required):
                return False
            if least <= len(required) or self._is_open(shape):
                return True
            return least <= sum(self.possible(self.member(shape, key)) for key in self.keys(shape))
        return bool(constants(shape, kind))

    def _expand(self, node: Node, kind: str, holds: bool) -> list[Shape]:
        key = (node, kind, holds)
        if key not in self._known:
            self._known[key] = None
            try:
                facts = [fact for fact in node.facts if fact.kind in (None, kind)]
                self._known[key] = self._all_hold(facts, kind) if holds else self._one_fails(facts, kind)
            finally:
                if self._known[key] is None:
                    del self._known[key]
        if (shapes := self._known[key]) is None:
            raise SelfReference("it refers to itself for the same value")
        return shapes

    def _all_hold(self, facts: list[Fact], kind: str) -> list[Shape]:
        if any(fact.name in ("kinds", "enum") and kind not in fact.value for fact in facts):
            return []
        logic = [fact for fact in facts if fact.name in ("all", "not", "any", "one")]
        plain = [fact for fact in facts if fact.name not in ("all", "not", "any", "one", "kinds")]
        shapes = [tuple(fact._replace(value=fact.value[kind]) if fact.name == "enum" else fact for fact in plain)]
        for fact in sorted(logic, key=lambda fact: fact.name == "one"):  # the rest may keep its branches apart
            if fact.name == "one":
                shapes = self._exactly_one(shapes, fact, kind)
            elif fact.name == "any":
                options = _union(self._expand(node, kind, True) for node in fact.value)
                shapes = self._both(shapes, options, kind, fact.source)
            else:
                shapes = self._both(shapes, self._expand(fact.value, kind, fact.name == "all"), kind, fact.source)
        return shapes

    def _exactly_one(self, context: list[Shape], fact: Fact, kind: str) -> list[Shape]:
        branches = [self._expand(node, kind, True) for node in fact.value]
        result = []
        for index, branch in enumerate(branches):
            shapes = self._both(context, branch, kind, fact.source)
            for other, node in enumerate(fact.value):
                pairs = (mine + theirs for mine in shapes for theirs in branches[other])
                if other != index and any(self._has_values(pair, kind) for pair in pairs):
                    shapes = self._both(shapes, self._expand(node, kind, False), kind, fact.source)
            result.append(shapes)
        return _union(result)

    def _both(self, left: list[Shape], right: list[Shape], kind: str, source: str) -> list[Shape]:
        if left == _ALWAYS or right == _ALWAYS:
            return right if left == _ALWAYS else left
        if len(left) * len(right) > max(MAX_SHAPES, len(left), len(right)):
            return [(*shape, Fact("unknown", source=f"{source} (it has too many alternatives)")) for shape in left]
        shapes = [one + other for one in left for other in right]
        return shapes if len(shapes) == 1 else [shape for shape in shapes if self._has_values(shape, kind)]

    def _one_fails(self, facts: list[Fact], kind: str) -> list[Shape]:
        if any(fact.name in ("kinds", "enum") and kind not in fact.value for fact in facts):
            return _ALWAYS
        return _union(self._fails(fact, kind) for fact in facts)

    def _fails(self, fact: Fact, kind: str) -> list[Shape]:
        if fact.name in ("all", "not"):
            return self._expand(fact.value, kind, fact.name == "not")
        if fact.name not in ("any", "one"):
            return [
                tuple(each._replace(source=each.source or fact.source) for each in way)
                for way in self._ways(fact, kind)
            ]
        none = _ALWAYS
        for node in fact.value:
            none = self._both(none, self._expand(node, kind, False), kind, fact.source)
        branches = [self._expand(node, kind, True) for node in fact.value] if fact.name == "one" else []
        return _union([none, *(self._both(one, other, kind, fact.source) for one, other in combinations(branches, 2))])

    def _ways(self, fact: Fact, kind: str) -> Iterator[list[Fact]]:
        """The ways in which a plain fact can be false."""
        value = fact.value
        match fact.name:
            case "kinds":
                pass
            case "enum" if kind == "string":
                yield [Fact("except", value[kind])]
            case "enum" if kind == "number":
                lows, highs = ([[Fact(end, (each, True))] for each in sorted(value[kind])] for end in ("low", "high"))
                yield from (low + high for low, high in zip([[], *lows], [*highs, []], strict=True))
            case "enum":
                yield [Fact("enum", [each for each in constants((), kind) if each not in value[kind]])]
            case "low" | "high":
                yield [Fact("high" if fact.name == "low" else "low", (value[0], not value[1]))]
            case "whole" | "step" if value == 1:
                yield [Fact("whole", False)]
            case "least":
                yield from [[Fact("most", value - 1)]] * (value > 0)
            case "most":
                yield [Fact("least", value + 1)]
            case "like":
                yield [Fact("unlike", value)]
            case "has":
                yield [Fact("members", Members({value: NOTHING}))]
            case "contains" if value[1] == 1:
                yield [Fact("items", Items((), self._opposite(value[0])))]
            case "items" if not value.first or value.rest in (ANYTHING, NOTHING):
                for index, node in enumerate(value.first):
                    if node is not ANYTHING:
                        first = (*[ANYTHING] * index, self._opposite(node))
                        yield [Fact("least", index + 1), Fact("items", Items(first))]
                if value.rest is NOTHING:
                    yield [Fact("least", len(value.first) + 1)]
                elif value.rest is not ANYTHING:
                    yield [Fact("contains", (self._opposite(value.rest), 1))]
            case "members":
                for key, node in value.named.items():
                    if node is not ANYTHING:
                        yield [Fact("has", key), Fact("members", Members({key: self._opposite(node)}))]
                if value.others is not ANYTHING or any(node is not ANYTHING for _, node in value.patterns):
                    yield [Fact("stray", value)]
            case "unknown":
                yield [fact]
            case _:
                yield [Fact("unknown", source=f"{fact.source} (it must not hold)")]

    def _without_strays(self, shape: Shape) -> Iterator[Shape]:
        """Says which key breaks the rule, where that can only be one that the shape mentions."""
        stray = next((fact for fact in shape if fact.name == "stray"), None)
        if stray is None:
            yield shape
            return
        rest = tuple(fact for fact in shape if fact is not stray)
        if self._is_open(shape) or len(values_of(shape, "stray")) > 2:
            unknown = Fact("unknown", source=f"{stray.source} (an unlisted key would have to break a rule)")
            yield (*(fact for fact in rest if fact.name != "stray"), unknown)
            return
        for key in self.keys(shape):
            for node in term_of(_applying(stray.value, key)):
                broken = Fact("members", Members({key: self._opposite(node)}))
                yield from self._without_strays((*rest, Fact("has", key), broken))

    def _opposite(self, node: Node) -> Node:
        if node not in self._opposites:
            self._opposites[node] = Node([Fact("not", node, source="not")])
            self._opposites[self._opposites[node]] = node
        return self._opposites[node]


def constants(shape: Shape, kind: str) -> list[bool | None]:
    """The values of a shape of null or boolean."""
    values: list[bool | None] = [None] if kind == "null" else [True, False]
    return [value for value in values if all(value in enum for enum in values_of(shape, "enum"))]


def _applying(members: Members, key: str) -> list[Node]:
    nodes = [members.named[key]] if key in members.named else []
    nodes += [node for pattern, node in members.patterns if strings.is_like(key, pattern)]
    return nodes or [members.others]


def _union(lists: Iterable[list[Shape]]) -> list[Shape]:
    shapes = [shape for some in lists for shape in some]
    return shapes if all(shapes) else _ALWAYS
