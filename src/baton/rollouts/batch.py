"""What `take` and `get` return."""

from dataclasses import dataclass
from typing import Any


@dataclass(eq=False, repr=False)
class Batch:
    partition: str
    rows: list[int]
    keys: list[str | None]
    fields: list[str]
    data: Any  # a dict by field; a TensorDict if every field was put in one; empty after `fetch=False`

    @property
    def meta(self) -> dict[str, Any]:
        """Plain data, with which any process can fetch the batch: `queue.get(**meta)`."""
        return {"partition": self.partition, "rows": self.rows, "fields": self.fields}

    def __getitem__(self, field: str) -> Any:
        return self.data[field]

    def __contains__(self, field: str) -> bool:
        return field in self.fields

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<Batch of {len(self.rows)} rows of {self.partition!r}: {', '.join(self.fields)}>"
