"""An API worker of `baton serve`: HTTP, text and routing, over the command's engines."""

import asyncio
from typing import Any

from baton.api.app import create_app
from baton.api.fleet import fleet_endpoints
from baton.api.openai import llm_endpoints
from baton.api.server import serve
from baton.api.settings import HttpSettings
from baton.frontend import Frontends, parse_defaults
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
            app = create_app([*llm_endpoints(frontends), *fleet_endpoints(frontends)], http)
            # HTTP starts first, so that /health answers 503 while the engines load.
            close = asyncio.Event()
            tasks.create_task(serve(app, context.sockets, http, close))
            await router.ready()
            await frontends.get()
            context.ready()
            await stop.wait()
            await router.leave(http.drain_timeout)
            close.set()

    run_async(main, context)
