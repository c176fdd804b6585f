"""A loaded model: its forward pass as a list of operations, which each backend lowers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from baton.backends.layer_cache import CacheShape
from baton.backends.ops import Attend, Embed, Matrix, Operation
from baton.checkpoints.weights import Weight
from baton.request.commands import Task


class Loader(Protocol):
    """Copies weights into a backend's own layout, quantizing plain arrays if it was asked to."""

    def matrix(self, parts: Sequence[Weight], bias: NDArray[Any] | None = None) -> Matrix:
        """The parts' rows, one after another. Parts may differ in format."""

    def table(self, weight: Weight, exact: bool = False) -> Matrix:
        """An embedding or output layer, for `Embed` and `Linear`. It keeps 8 bits or more; `exact` keeps all."""


class LowRank(NamedTuple):
    """Adds x @ down.T @ up.T to a `Linear`'s outputs from `first_row` on."""

    first_row: int
    down: Matrix
    up: Matrix


Adapter = Mapping[int, Sequence[LowRank]]  # by the place of a `Linear` in the program, in the order of their rows


@dataclass(frozen=True, eq=False)
class Network:
    """`head` turns rows of `result` into logits. Without one, a row of `result` is itself the answer: a vector."""

    result: Operation
    head: Matrix | None
    context: int
    soft_cap: float | None = None  # logit = cap * tanh(logit / cap)
    task: Task = "generate"

    @cached_property
    def program(self) -> list[Operation]:
        """All that `result` needs, each after its inputs."""
        done: dict[Operation, None] = {}
        stack = [self.result]  # not by recursion: a deep model is deeper than Python's stack
        while stack:
            if missing := [each for each in inputs_of(stack[-1]) if each not in done]:
                stack.append(missing[0])
            else:
                done[stack.pop()] = None
        return list(done)

    @cached_property
    def layer_of(self) -> dict[Operation, int]:
        """For each operation that uses the cache, its entry in `cache_shape.layers`."""
        layers = {each: index for index, each in enumerate(each for each in self.program if each.cache)}
        return layers | {each: layers[each.shares] for each in self.program if isinstance(each, Attend) and each.shares}

    @cached_property
    def cache_shape(self) -> CacheShape:
        return CacheShape(tuple(cache for each in self.program if (cache := each.cache)))

    @cached_property
    def vocab_size(self) -> int:
        """Ids from here on have no row in a table."""
        return min(each.table.rows for each in self.program if isinstance(each, Embed) and each.by == "token")

    @property
    def output_width(self) -> int:
        return self.head.rows if self.head else self.result.width


def inputs_of(operation: Operation) -> Iterator[Operation]:
    return (value for value in vars(operation).values() if isinstance(value, Operation))
