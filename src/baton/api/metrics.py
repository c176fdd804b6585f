"""GET /metrics. API workers that share PROMETHEUS_MULTIPROC_DIR report their sums, whichever of them is asked."""

import os
from collections.abc import Awaitable, Callable, Iterable

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from starlette.responses import Response

from baton.api.endpoint import Call, Endpoint

_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)

HTTP_REQUESTS = Counter(
    "baton_http_requests", "Finished HTTP requests; 499 means the client left", ["route", "status", "model", "key"]
)
REQUEST_TIME = Histogram("baton_request_seconds", "From a request's arrival to its end", ["model"], buckets=_SECONDS)
REQUEST_TOKENS = Counter("baton_request_tokens", "Prompt, cached and generated tokens", ["model", "key", "kind"])


def count_call(call: Call, route: str, status: int, seconds: float) -> None:
    """Labels hold only names that the operator chose, so no client can add series."""
    spent = call.spent
    HTTP_REQUESTS.labels(route, status, spent.model if spent else "", call.client).inc()
    if spent:
        REQUEST_TIME.labels(spent.model).observe(seconds)
        counts = {"prompt": spent.prompt_tokens, "cached": spent.cached_tokens, "generated": spent.tokens}
        for kind, count in counts.items():
            REQUEST_TOKENS.labels(spent.model, call.client, kind).inc(count)


class _Snapshot(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = list(metrics)

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def metrics_endpoint(gather: Callable[[], Awaitable[Iterable[Metric]]] | None = None) -> Endpoint:
    """`gather` fetches what is counted once, outside the API workers: the engines' gauges."""

    async def metrics(call: Call) -> Response:
        registry = REGISTRY
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            registry = CollectorRegistry()
            MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        gathered = await gather() if gather else []
        return Response(generate_latest(_Snapshot([*gathered, *registry.collect()])), media_type=_MEDIA_TYPE)

    summary = "Metrics in Prometheus's text format"
    return Endpoint("GET", "/metrics", metrics, summary=summary, media_type="text/plain", access="public", quiet=True)
