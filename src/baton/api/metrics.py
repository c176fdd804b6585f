"""GET /metrics. API workers that share PROMETHEUS_MULTIPROC_DIR report their sums, whichever of them is asked."""

import os
from collections.abc import Awaitable, Callable, Iterable

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Metric, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from starlette.responses import Response

from baton.api.endpoint import Call, Endpoint

_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

HTTP_REQUESTS = Counter("baton_http_requests", "Finished HTTP requests; 499 means the client left", ["route", "status"])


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
