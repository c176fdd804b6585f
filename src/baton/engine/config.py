"""An engine's settings. The process that only starts engines imports this, so it stays free of numpy."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from baton.backends import BackendName
    from baton.backends.base import Quantize
    from baton.request.commands import Role
    from baton.wire import TransportName


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str  # a hub name, a folder or a .gguf file
    served_name: str | None = None  # None serves it as `model`
    name: str = "engine-0"  # unique within `folder`, and the same after a restart
    role: Role = "both"  # advice to routers: every engine can do everything
    quantize: Quantize = "none"
    backend: BackendName = "auto"
    device: str | None = None
    threads: int | None = None
    context: int | None = None  # None takes the model's
    kv_tokens: int | None = None  # None takes this engine's share of the free memory
    states: int | None = None  # for windows and recurrent layers. None takes a share of the free memory
    memory_shares: int = 1  # how many engines share this device's memory
    step_tokens: int | None = None  # None takes the backend's
    speculate: Literal["auto", "off"] = "auto"
    adapters: dict[str, str] = field(default_factory=dict)  # each one's name, and its folder or hub name
    kv_disk: str | None = None  # a folder in which prefixes outlive eviction and restarts
    kv_disk_bytes: int = 20 << 30
    max_running: int = 256
    max_waiting: int = 1024  # beyond max_running + max_waiting, a request is refused
    transport: TransportName = "zmq"  # to front ends; KV always moves over ZeroMQ
    folder: str | None = None  # private to the command: KV sockets and updated weights. None makes a temporary one
    cluster_key: str | None = field(default=None, repr=False)  # with it, KV also moves between hosts
    advertise_host: str | None = None  # where other hosts reach this one; None takes the worker's own
    trusted_network: bool = False
    lease_seconds: float = 30.0
