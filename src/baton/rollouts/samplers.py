"""Samplers choose among a task's ready rows, and deal them to data-parallel ranks."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from baton.request.errors import SetupError
from baton.user_code import load_named


class Group(NamedTuple):
    """Rows that are taken together. Without `group=`, one row."""

    rows: tuple[int, ...]
    length: int  # summed over the rows and the fields asked for; a scalar counts 1
    label: int | str | None  # the rows' `group` field
    keys: tuple[str | None, ...]


# (ready groups, oldest first; groups wanted by each rank; ranks) -> one hand for each rank, or None to wait for more.
# The groups are found lazily, so a sampler pays only for as many as it looks at.
Sampler = Callable[[Iterator[Group], int, int], list[list[Group]] | None]


def sequential(ready: Iterator[Group], count: int, ranks: int) -> list[list[Group]] | None:
    """The oldest groups, in order: the first `count` to rank 0, and so on."""
    groups = list(islice(ready, count * ranks))
    if len(groups) < count * ranks:
        return None
    return [groups[rank * count : (rank + 1) * count] for rank in range(ranks)]


def balanced(ready: Iterator[Group], count: int, ranks: int) -> list[list[Group]] | None:
    """The oldest groups, dealt so that the ranks' total lengths differ by no more than the groups' lengths do."""
    groups = sorted(islice(ready, count * ranks), key=lambda group: -group.length)
    if len(groups) < count * ranks:
        return None
    hands: list[list[Group]] = [[] for _ in range(ranks)]
    totals = [0] * ranks
    for start in range(0, len(groups), ranks):
        lightest_first = sorted(range(ranks), key=totals.__getitem__)
        for rank, group in zip(lightest_first, groups[start : start + ranks], strict=True):
            hands[rank].append(group)
            totals[rank] += group.length
    return [sorted(hand) for hand in hands]


BUILT_IN: dict[str, Sampler] = {"sequential": sequential, "balanced": balanced}


def load_samplers(specs: list[str]) -> dict[str, Sampler]:
    """Each spec is FILE.py:NAME. They come from the command line, and never from a client."""
    samplers: dict[str, Any] = {spec.rpartition(":")[2]: load_named(spec, "sampler") for spec in specs}
    if useless := [name for name, sampler in samplers.items() if not callable(sampler)]:
        raise SetupError(f"the sampler {useless[0]!r} is not a function", "sampler")
    return samplers
