"""An API worker of `baton run`: POST /predict, /health and /metrics."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from starlette.responses import Response

from baton.api.app import create_app
from baton.api.endpoint import Call, Endpoint
from baton.api.metrics import metrics_endpoint
from baton.api.responses import Stream, json_response
from baton.api.server import serve
from baton.service.config import FrontConfig
from baton.service.dispatch import Dispatcher, Prediction
from baton.wire import create_transport
from baton.workers import Context
from baton.workers.aio import run_async

_RECONNECT_SECONDS = 2.0


def _endpoints(dispatcher: Dispatcher, workers: int, context: Context) -> list[Endpoint]:
    async def predict(call: Call) -> Response | Stream:
        prediction = dispatcher.submit(call.id, call.raw, call.http.headers.get("content-type", ""))
        try:
            data, part = await prediction.next()
        except BaseException:
            prediction.close()
            raise
        if part == "more":
            return Stream(_rest(prediction, data), "application/x-ndjson")
        prediction.close()
        return Response(data, media_type="application/json" if part == "whole" else "application/x-ndjson")

    async def health(call: Call) -> Response:
        up = dispatcher.workers_up if context.is_ready else 0
        state = {"status": "ok" if up else "unavailable", "workers_up": up, "workers": workers}
        return json_response(state, 200 if up else 503)

    return [
        Endpoint("POST", "/predict", predict, summary="One JSON value, or one line of JSON for each item of a stream"),
        Endpoint("GET", "/health", health, summary="200 if a worker is up, else 503", access="public", quiet=True),
        metrics_endpoint(),
    ]


async def _rest(prediction: Prediction, first: bytes) -> AsyncGenerator[bytes, None]:
    try:
        yield first
        part = "more"
        while part == "more":
            data, part = await prediction.next()
            if data:
                yield data
    finally:
        prediction.close()


def run(config: FrontConfig, context: Context) -> None:
    async def main(stop: asyncio.Event) -> None:
        dispatcher = Dispatcher(create_transport(config.transport), config.workers, config.max_requests)
        app = create_app(_endpoints(dispatcher, len(config.workers), context), config.http)
        async with asyncio.TaskGroup() as tasks:
            connections = tasks.create_task(dispatcher.run())
            if context.restarts:  # clients wait in the socket's backlog, and get no 503 from a worker that is not ready
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(dispatcher.all_connected(), _RECONNECT_SECONDS)
            serving = tasks.create_task(serve(app, context.sockets, config.http, stop))
            if not context.restarts:  # later, one worker that is down must not hold the others back
                await dispatcher.all_connected()
            context.ready()
            await serving
            connections.cancel()

    run_async(main, context)
