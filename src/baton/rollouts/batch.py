"""What `take` and `get` return."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from baton.rollouts.columns import as_tensordict


@dataclass(eq=False, repr=False)
class Batch:
    partition: str
    rows: list[int]
    keys: list[str | None]
    fields: list[str]
    _values: dict[str, Any]
    _in_tensordict: bool = False

    @cached_property
    def data(self) -> Any:
        """A dict by field, or a TensorDict if every field was put in one. Empty after `fetch=False`."""
        return as_tensordict(self._values, len(self.rows)) if self._in_tensordict else self._values

    @property
    def meta(self) -> dict[str, Any]:
        """Plain data, with which any process can fetch the batch: `queue.get(**meta)`."""
        return {"partition": self.partition, "rows": self.rows, "fields": self.fields}

    def __getitem__(self, field: str) -> Any:
        return self._values[field]

    def __contains__(self, field: str) -> bool:
        return field in self.fields

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<Batch of {len(self.rows)} rows of {self.partition!r}: {', '.join(self.fields)}>"
