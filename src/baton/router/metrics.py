"""What the router counts itself. The engines' figures are in `report`."""

from prometheus_client import Counter, Histogram

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

QUEUE_WAIT = Histogram(
    "baton_queue_wait_seconds", "Time in the router's and the engine's queue", ["model"], buckets=_SECONDS
)
FAILOVERS = Counter("baton_failovers", "Requests that went on after their engine was lost")
MIGRATIONS = Counter("baton_migrations", "Requests that went on after their engine was drained")
CATCH_UPS = Counter("baton_catch_ups", "Tries to bring an engine that was behind up to date", ["outcome"])
TRANSFERS = Counter("baton_kv_transfers", "KV transfers that the router asked for", ["outcome"])
TRANSFER_TIME = Histogram(
    "baton_kv_transfer_seconds", "Time to compute and send the KV of one transfer", buckets=_SECONDS
)
