"""An API worker of `baton serve`: HTTP, text and routing, over the command's engines."""

import asyncio
from dataclasses import replace
from typing import Any

from baton.api.app import create_app
from baton.api.endpoint import Call, Endpoint
from baton.api.fleet import fleet_endpoints
from baton.api.openai import llm_endpoints
from baton.api.page import page_endpoints
from baton.api.server import serve
from baton.api.settings import HttpSettings
from baton.frontend import Frontends, parse_defaults
from baton.request.errors import Unavailable
from baton.router import Router, RouterSettings
from baton.wire import create_transport
from baton.workers import Context
from baton.workers.aio import run_async


def run(config: dict[str, Any], context: Context) -> None:
    http: HttpSettings = config["http"]
    defaults = parse_defaults(config["sampling_defaults"])
    transport = create_transport(config["transport"], key=http.cluster_key, encrypt=config["encrypt"])
    settings = RouterSettings(
        strategy=config["strategy"],
        health_timeout=config["health_timeout"],
        api_key=http.api_key,
        cluster_key=http.cluster_key,
        shared_folder=config["shared_folder"],
    )

    async def main(stop: asyncio.Event) -> None:
        async with Router(settings) as router, asyncio.TaskGroup() as tasks:
            for name, address in config["engines"].items():
                router.add_local(name, transport, address)
            frontends = Frontends(router, defaults)
            endpoints = [*llm_endpoints(frontends), *fleet_endpoints(frontends), *page_endpoints()]
            app = create_app([_once_ready(e, context) if e.path == "/health" else e for e in endpoints], http)
            # HTTP starts first, so that /health answers 503 while the engines load.
            close = asyncio.Event()
            tasks.create_task(serve(app, context.sockets, http, close))
            if not context.restarts:  # later, one engine that is down must not hold the others back
                await router.ready()
                await frontends.get()
            context.ready()
            await stop.wait()
            await router.leave(http.drain_timeout)
            close.set()

    run_async(main, context)


def _once_ready(health: Endpoint, context: Context) -> Endpoint:
    """The first 200 means that all the engines and the tokenizer are loaded, and that SIGTERM drains."""

    async def handler(call: Call) -> object:
        if not context.is_ready:
            raise Unavailable("The server is starting.")
        return await health.handler(call)

    return replace(health, handler=handler)
