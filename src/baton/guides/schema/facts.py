"""What a schema says, reduced to a few kinds of fact.

| about   | fact and its value                                                                            |
|---------|-----------------------------------------------------------------------------------------------|
| logic   | all, not: a `Node`. any, one: nodes                                                           |
| values  | kinds: a set of `KINDS`. enum: a dict from some kinds to their values                         |
| numbers | low, high: (bound, exclusive). step: a `Fraction`. whole: whether it is an integer            |
| strings | like, unlike: a regex. format: its name. except: strings                                      |
| arrays  | items: `Items`. contains: (node, how many at least). unique                                   |
| objects | members, stray: `Members`, which hold or are broken by an unlisted key. has: a key. names     |
| sizes   | least, most: of a string, array or object                                                     |
| unknown | something that cannot be enforced. So is its negation, and ignoring it only ever allows more  |
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

KINDS = ("null", "boolean", "number", "string", "array", "object")


class Fact(NamedTuple):
    name: str
    value: Any = None
    kind: str | None = None  # it says nothing about values of another kind
    source: str = ""  # the keyword and its place, for messages


@dataclass(eq=False)
class Node:
    """One schema: all of its facts hold."""

    facts: list[Fact] = field(default_factory=list)


Term = tuple[Node, ...]  # all of these hold
Shape = tuple[Fact, ...]  # all of these hold, they are about one kind, and none is logic
ANYTHING = Node()
NOTHING = Node([Fact("kinds", frozenset())])


@dataclass(frozen=True, eq=False)
class Items:
    first: tuple[Node, ...] = ()
    rest: Node = ANYTHING


@dataclass(frozen=True, eq=False)
class Members:
    named: dict[str, Node]
    patterns: tuple[tuple[str, Node], ...] = ()
    others: Node = ANYTHING


def values_of(shape: Shape, name: str) -> list[Any]:
    return [fact.value for fact in shape if fact.name == name]


def size_of(shape: Shape) -> tuple[int, int | None]:
    return max(values_of(shape, "least"), default=0), min(values_of(shape, "most"), default=None)


def source_of(shape: Shape, *names: str) -> str:
    return next(fact.source for fact in shape if fact.name in names)


def term_of(nodes: Any) -> Term:
    return tuple(dict.fromkeys(node for node in nodes if node is not ANYTHING))
