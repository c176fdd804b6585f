"""Which large parts the requests on one link have in common. They are told apart by identity."""

from dataclasses import dataclass
from typing import Any

from baton.request.generation import Request
from baton.request.shares import large_parts


@dataclass(eq=False)
class LargePart:
    field: str
    value: Any  # holding it keeps its `id` from being used again
    users: int = 0
    sent: Any = None  # the link's own note of how the other end knows it


class PartTable:
    def __init__(self) -> None:
        self._parts: dict[tuple[str, int], LargePart] = {}

    def hold(self, request: Request) -> list[LargePart]:
        parts = [self._parts.setdefault((n, id(value)), LargePart(n, value)) for n, value in large_parts(request)]
        for part in parts:
            part.users += 1
        return parts

    def drop(self, parts: list[LargePart]) -> list[LargePart]:
        """Undo `hold`. Returns those that no request has any more."""
        for part in parts:
            part.users -= 1
        return [self._parts.pop((part.field, id(part.value))) for part in parts if not part.users]
