"""A streaming table of tensors between engines, reward workers and trainers. Names load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from baton.rollouts.batch import Batch
    from baton.rollouts.client import AsyncQueue, Lease, Queue, connect, connect_async
    from baton.rollouts.dataset import RolloutDataset
    from baton.rollouts.engines import Engines
    from baton.rollouts.errors import LeaseLost, RowsLost, RowsMissing
    from baton.rollouts.filler import fill
    from baton.rollouts.samplers import Group

__all__ = [
    "AsyncQueue",
    "Batch",
    "Engines",
    "Group",
    "Lease",
    "LeaseLost",
    "Queue",
    "RolloutDataset",
    "RowsLost",
    "RowsMissing",
    "connect",
    "connect_async",
    "fill",
]

_MODULES = {
    "batch": ("Batch",),
    "client": ("AsyncQueue", "Lease", "Queue", "connect", "connect_async"),
    "dataset": ("RolloutDataset",),
    "engines": ("Engines",),
    "errors": ("LeaseLost", "RowsLost", "RowsMissing"),
    "filler": ("fill",),
    "samplers": ("Group",),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
