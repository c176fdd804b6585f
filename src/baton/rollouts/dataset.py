"""A torch dataset over `take`."""

from collections.abc import Iterator, Sequence
from typing import Any, Unpack

from torch.utils.data import IterableDataset

from baton.rollouts.client import Queue, TakeOptions


class RolloutDataset(IterableDataset[dict[str, Any]]):
    """Yields whole batches, as dicts of the fields plus "rows", so give its DataLoader `batch_size=None`.

    It ends when a take times out. A batch is acknowledged when the next one is asked for, and goes back to the task
    if the loop is left before that. DataLoader workers ask ahead, so only `num_workers=0` loses nothing in a crash.
    """

    def __init__(
        self, queue: Queue, partition: str, task: str, fields: Sequence[str], size: int, **options: Unpack[TakeOptions]
    ) -> None:
        self._queue, self._arguments, self._options = queue, (partition, task, fields, size), options

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while True:
            try:
                batch = self._queue.take(*self._arguments, **self._options)
            except TimeoutError:
                return
            with batch:
                yield {"rows": batch.rows, **{field: batch[field] for field in batch.fields}}
