"""A router's settings."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class RouterSettings:
    strategy: str = "least-conn"  # a built-in name, or FILE.py:NAME
    max_conns: int | None = None  # requests at once on each engine or upstream; None sets no limit
    queue: int = 1024  # client requests that may wait for a permit
    queue_timeout: float = 60.0
    health_interval: float = 0.5
    health_timeout: float = 11.0  # an engine that is silent for this long counts as frozen
    dns_interval: float = 2.0
    api_key: str | None = field(default=None, repr=False)  # sent to remote engines
    cluster_key: str | None = field(default=None, repr=False)  # without it, no KV moves between remote engines
    upstream_key: str | None = field(default=None, repr=False)  # sent to upstreams
    shared_folder: str | None = None  # where the API workers of one command tell each other of changes
