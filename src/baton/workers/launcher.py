"""What to run, and what a supervisor needs from whoever runs it."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.workers.context import Report


@dataclass(frozen=True)
class Worker:
    """`target` is "module:function", called as `function(config, context)` in a fresh process."""

    name: str
    target: str
    config: object = None  # pickled
    restart: bool = True
    optional: bool = False  # `wait_ready` does not wait for it, and `Supervisor.failure` tells if it cannot start
    memory_advice: str = "free some, or raise the limit"  # if it runs out while it starts
    stall_timeout: float | None = 60  # it is killed if it has been ready, but has not beaten, for this long
    on_ray: bool = False  # if the supervisor has a cluster
    cpus: float = 0  # to reserve on Ray
    gpus: float = 0
    env: Mapping[str, str] = field(default_factory=dict)
    sockets: Sequence[socket.socket] = ()  # shared with it as `Context.sockets`; not on Ray


class Place(NamedTuple):
    """As in `Context`."""

    address: str
    host: str
    sharers: int


class Process(ABC):
    """One life of a worker. No method waits for it."""

    label: str  # for the log, such as "pid 4242"
    descriptors: Sequence[int] = ()  # one turns readable when there is news
    killed = False  # it has ended as one does that the kernel or an allocator ends for lack of memory

    @abstractmethod
    def ask(self) -> None:
        """Ask for a report."""

    @abstractmethod
    def reports(self) -> list[Report]:
        """Those that have come since the last call."""

    @abstractmethod
    def ended(self) -> str | None:
        """How, once it has and its last report has been taken."""

    def working(self) -> bool:
        """Whether it has used the CPU since the last call: native code that holds the GIL also silences reports."""
        return False

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def kill(self) -> None: ...


class Launcher(ABC):
    @abstractmethod
    def place(self, workers: Sequence[Worker]) -> list[Place]:
        """Find room for the workers. Each keeps its place across restarts."""

    @abstractmethod
    def launch(self, worker: Worker, place: Place, restarts: int) -> Process: ...

    @abstractmethod
    def close(self) -> None: ...
