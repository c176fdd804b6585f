"""Start, watch and stop processes, here or on Ray."""

from baton.workers.context import Context
from baton.workers.launcher import Worker
from baton.workers.supervisor import Supervisor

__all__ = ["Context", "Supervisor", "Worker"]
