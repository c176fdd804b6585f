"""What `baton run` tells its processes."""

from dataclasses import dataclass

from baton.api.settings import HttpSettings
from baton.wire import TransportName


@dataclass(frozen=True)
class WorkerConfig:
    target: str  # FILE.py:CLASS
    device: str
    transport: TransportName


@dataclass(frozen=True)
class FrontConfig:
    workers: dict[str, str]  # addresses, by name
    transport: TransportName
    max_requests: int  # open at once on each worker
    http: HttpSettings
