"""Writes a rule for each schema that a value may have to follow."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from baton.guides.quoting import RAW
from baton.guides.schema import strings
from baton.guides.schema.facts import (
    ANYTHING,
    KINDS,
    Fact,
    Members,
    Node,
    Shape,
    Term,
    size_of,
    source_of,
    term_of,
    values_of,
)
from baton.guides.schema.numbers import Numbers
from baton.guides.schema.reading import SchemaReader
from baton.guides.schema.rules import BITS, Rules
from baton.guides.schema.shapes import Shapes, constants
from baton.guides.schema.spelling import Spelling
from baton.guides.schema.strings import MAX_REPEATS
from baton.text.tools.notation import Notation, kinds_of

_AN_OBJECT = Node([Fact("kinds", frozenset(["object"]))])


def to_lark(schema: Any, notation: Notation | None = None, exact: bool = True) -> tuple[str, list[str]]:
    """The grammar, and what it does not enforce. If `exact`, that is nothing, or `ValueError` says what it would be.

    With a `notation` the value is a call's arguments.
    """
    writer = _SchemaWriter(schema, notation, exact)
    return writer.grammar(), list(dict.fromkeys(writer.relaxed))


class _SchemaWriter:
    def __init__(self, schema: Any, notation: Notation | None, exact: bool) -> None:
        reader = SchemaReader(schema, forgiving=not exact)
        self.relaxed = reader.ignored
        self._schema, self._root, self._exact, self._is_call = schema, reader.root, exact, notation is not None
        self._shapes, self._rules = Shapes(), Rules()
        self._spelling = Spelling(notation or Notation(), self._rules)
        self._names: dict[Term, str] = {}
        self._unwritten: list[Term] = []

    def grammar(self) -> str:
        if self._is_call:
            shapes = self._checked(term_of([self._root, _AN_OBJECT]), "object")
            options = [rule for shape in shapes if (rule := self._object(shape, arguments=True))]
        else:
            options = [text for _, text in self._options(term_of([self._root]))]
        if not options:
            raise ValueError("no value satisfies it")
        self._rules.define("start", options)
        while self._unwritten:
            term = self._unwritten.pop()
            if not (options := [text for _, text in self._options(term)]):
                raise ValueError("a part of it needs a value that cannot be written")
            self._rules.define(self._names[term], options)
        return "\n".join(self._rules.lines)

    def _give_up(self, source: str) -> None:
        if self._exact:
            raise ValueError(f"{source} cannot be enforced")
        self.relaxed.append(source)

    def _checked(self, term: Term, kind: str) -> list[Shape]:
        shapes = self._shapes.of(term, kind)
        for fact in (fact for shape in shapes for fact in shape if fact.name == "unknown"):
            self._give_up(fact.source)
        return shapes

    def _value(self, term: Term) -> str:
        if term not in self._names:
            self._names[term] = self._rules.name()
            self._unwritten.append(term)
        return self._names[term]

    def _options(self, term: Term, kinds: tuple[str, ...] = KINDS) -> Iterator[tuple[str, str]]:
        for kind in kinds:
            for shape in self._checked(term, kind):
                if text := self._written(shape, kind):
                    yield kind, text

    def _written(self, shape: Shape, kind: str) -> str | None:
        match kind:
            case "string":
                return self._spelling.string(partial(strings.content, self._tractable(shape)))
            case "array":
                return self._array(shape)
            case "object":
                return self._object(shape, arguments=False)
            case "number" if (numbers := Numbers(shape)).terminal() is None and (rule := numbers.rule()):
                return self._rules.rule(rule)
        return self._rules.terminal(self._scalar(shape, kind, argument=False))

    def _scalar(self, shape: Shape, kind: str, argument: bool) -> str:
        if kind != "number":
            return " | ".join(self._spelling.constant(value, argument) for value in constants(shape, kind))
        if terminal := Numbers(shape).terminal():
            return terminal
        self._give_up(source_of(shape, "step"))
        return self._scalar(tuple(fact for fact in shape if fact.name != "step"), kind, argument)

    def _tractable(self, shape: Shape) -> Shape:
        try:
            strings.has_strings(shape)
        except ValueError:
            self._give_up(f"{source_of(shape, 'like', 'unlike', 'format', 'except')} (it is too intricate)")
            return tuple(fact for fact in shape if fact.name in ("least", "most"))
        return shape

    def _array(self, shape: Shape) -> str:
        brackets, rules = self._spelling.array, self._rules
        least, most, first = self._shapes.array_size(shape)
        most = None if most is None else min(most, MAX_REPEATS)
        rest = self._shapes.item(shape, first)
        contains = values_of(shape, "contains")
        if values_of(shape, "unique") and most not in (0, 1):
            if not first and not contains and (items := self._few_values(rest)) and least <= len(items):
                return rules.counted(brackets, [], items, least, most)
            self._give_up(source_of(shape, "unique"))
        if len(contains) == 1 and not first and most is None and least <= contains[0][1] <= BITS:
            return self._containing(rest, *contains[0])
        if contains:
            self._give_up(source_of(shape, "contains"))
        items = [self._value(self._shapes.item(shape, index)) for index in range(first)]
        tail = ""
        if most != first:
            tail = rules.repeated(self._value(rest), brackets.separator, least - first, most and most - first)
        for index in reversed(range(first + bool(tail))):
            text = f"{brackets.separator if index else ''} {' '.join(items[index : index + 1])} {tail}"
            tail = rules.rule(text if index < least else f"({text})?")
        return f"{brackets.opening} {tail} {brackets.closing}"

    def _containing(self, items: Term, wanted: Node, count: int) -> str:
        """By left recursion, so that a long array does not multiply the ways to read it."""
        brackets, item, match = self._spelling.array, self._value(items), self._value(term_of([*items, wanted]))
        before = self._rules.rule(self._rules.repeated(item, brackets.separator, 1, None))
        for number in range(count):
            name = self._rules.name()
            options = [f"{before} {brackets.separator} {match}", f"{name} {brackets.separator} {item}"]
            self._rules.define(name, options if number else [*options, match])
            before = name
        return f"{brackets.opening} {before} {brackets.closing}"

    def _few_values(self, term: Term) -> list[str] | None:
        """A rule for each of its values, if they are few enough to be told apart."""
        values: dict[tuple[str, Any], None] = {}
        for kind in KINDS:
            for shape in self._checked(term, kind):
                if (listed := _listed(shape, kind)) is None:
                    return None
                values |= dict.fromkeys((kind, value) for value in listed)
        if len(values) > BITS:
            return None
        return [self._written((Fact("enum", [value]),), kind) or "" for kind, value in values]

    def _object(self, shape: Shape, arguments: bool) -> str | None:
        brackets, rules = self._spelling.arguments if arguments else self._spelling.object, self._rules
        needed = set(values_of(shape, "has"))
        members = []
        for key in self._shapes.keys(shape):
            term, spelled = self._shapes.member(shape, key), self._spelling.key(key, arguments)
            if spelled and self._shapes.possible(term) and (value := self._member_value(term, key, arguments)):
                members.append((f"{spelled} {value}", key in needed))
            elif key in needed:
                return None
        required, optional = ([text for text, must in members if must == want] for want in (True, False))
        other = self._unlisted(shape, arguments)

        least, most = size_of(shape)
        most = None if most is None or (not other and most >= len(members)) else min(most, MAX_REPEATS)
        if (other and least > len(required) + 1) or (not other and least > len(members)):
            self._give_up(f"{source_of(shape, 'least')} (unlisted keys could repeat)")
            least = 0
        counts = least > len(required) or most is not None
        # An answer's required properties keep their order, since a schema may put a reason before a verdict.
        ordered = not self._is_call and len({fact.source for fact in shape if fact.name == "has"}) < 2
        if most == len(required) or not (optional or (not ordered and len(required) > 1 and not counts)):
            return rules.in_order(brackets, required, other, least, most)
        if counts:
            if other and most is None:
                optional.append(rules.rule(rules.repeated(other, brackets.separator, 1, None)))
            elif other and most:
                optional += [other] * min(most - len(required), BITS)
            if len(required) + len(optional) <= BITS:
                return rules.counted(brackets, required, optional, least, most)
            self._give_up(f"{source_of(shape, 'least', 'most')} (only {BITS} properties can be counted)")
        return rules.in_any_order(brackets, members, other, required_in_order=ordered)

    def _unlisted(self, shape: Shape, arguments: bool) -> str | None:
        """A rule for one member whose key the schema does not list."""
        try:
            classes = self._shapes.key_classes(shape)
        except ValueError as error:
            self._give_up(f"{source_of(shape, 'members')} ({error})")
            classes = self._shapes.key_classes(
                (Fact("members", Members(dict.fromkeys(self._shapes.keys(shape), ANYTHING))),)
            )
        for names in values_of(shape, "names"):
            self._checked(term_of([names]), "string")
        options = []
        for each in classes:
            if value := self._member_value(each.term, None, arguments):
                options.append(f"{self._spelling.unlisted_key(partial(strings.content, each.keys), arguments)} {value}")
        return self._rules.rule(*options) if options else None

    def _member_value(self, term: Term, key: str | None, argument: bool) -> str | None:
        spelling = self._spelling
        if not argument or spelling.notation.style != "bare":
            return self._value(term)
        kinds = kinds_of(self._schema, key)
        options = []
        for kind in (kind for kind in KINDS if kind in kinds):
            for shape in self._checked(term, kind):
                if kind == "string":
                    options.append(spelling.bare_string(strings.content(self._tractable(shape), RAW), kinds))
                elif kind not in ("array", "object") and (kind != "number" or "string" in kinds):
                    options.append(spelling.fenced(self._scalar(shape, kind, argument=True)))
                elif text := self._written(shape, kind):
                    options.append(f"{text} {spelling.padded_fence}")
        return f"{self._rules.rule(*options)} {spelling.notation.after_value}" if options else None


def _listed(shape: Shape, kind: str) -> list[Any] | None:
    if kind in ("null", "boolean"):
        return constants(shape, kind)
    return Numbers(shape).listed() if kind == "number" else strings.listed_strings(shape) if kind == "string" else None
