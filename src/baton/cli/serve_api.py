"""An API worker of `baton serve`: HTTP, text and routing, over the command's engines."""

import asyncio
import contextlib
from dataclasses import replace

from baton.api.app import create_app
from baton.api.endpoint import Call, Endpoint
from baton.api.fleet import fleet_endpoints
from baton.api.openai import llm_endpoints
from baton.api.page import page_endpoints
from baton.api.server import serve
from baton.cli.model_defaults import model_defaults
from baton.cli.serving.keeper_link import KeeperLink, KeptCatalog, KeptKeyring
from baton.cli.serving.messages import ApiWorkerConfig, Standing
from baton.frontend import Frontends, parse_defaults
from baton.request.errors import BatonError, Unavailable
from baton.router import Router, RouterSettings
from baton.wire import create_transport
from baton.workers import Context
from baton.workers.aio import run_async


def run(config: ApiWorkerConfig, context: Context) -> None:
    async def main(stop: asyncio.Event) -> None:
        await _ApiWorker(config, context).run(stop)

    run_async(main, context)


class _ApiWorker:
    def __init__(self, config: ApiWorkerConfig, context: Context) -> None:
        self._config, self._context = config, context
        self._transport = create_transport(config.transport, key=config.http.cluster_key, encrypt=config.encrypt)
        settings = RouterSettings(
            strategy=config.strategy,
            health_timeout=config.health_timeout,
            api_key=config.engine_key,
            cluster_key=config.http.cluster_key,
            shared_folder=config.folder,
        )
        self._router = Router(settings)
        defaults = parse_defaults(config.sampling_defaults)
        self._frontends = Frontends(self._router, defaults, model_defaults(defaults, config.model_defaults))
        self._link = KeeperLink(create_transport(config.transport), config.keeper, self._follow)
        self._keyring = KeptKeyring(self._link)
        self._catalog = KeptCatalog(config.entries, self._link, self._router)
        self._engines: dict[str, str] = {}

    async def run(self, stop: asyncio.Event) -> None:
        router, http, context = self._router, self._config.http, self._context
        endpoints = [*llm_endpoints(self._frontends), *fleet_endpoints(self._frontends), *page_endpoints()]
        endpoints = [self._health(endpoint) if endpoint.path == "/health" else endpoint for endpoint in endpoints]
        app = create_app(endpoints, http, self._keyring, self._catalog)
        async with router, asyncio.TaskGroup() as tasks:
            joined = self._link.changed
            router.fleet.spawn(self._link.run())
            await joined.wait()  # until then the keys are not known
            if context.restarts:
                # Clients wait in the listener's backlog meanwhile. An engine that is down holds them for a moment.
                await router.settle()
                await self._build_frontends()
                context.ready()
            # At the first start HTTP comes first, so that /health answers 503 while the engines load.
            close = asyncio.Event()
            tasks.create_task(serve(app, context.sockets, http, close))
            if not context.restarts:
                await self._until_started()
                await self._build_frontends()
                context.ready()
            await stop.wait()
            await router.leave(http.drain_timeout)
            close.set()

    def _follow(self, standing: Standing) -> None:
        self._keyring.replace(standing.keys)
        self._keyring.required = standing.keys_required
        engines = {name: address for model in standing.models.values() for name, address in model.engines.items()}
        self._catalog.note_adapters()
        for name in self._engines.keys() - engines.keys():
            self._router.remove_local(name)
        for name, address in engines.items():
            if name not in self._engines:
                self._router.add_local(name, self._transport, address)
        self._engines = engines
        self._frontends.forget_unloaded()

    async def _until_started(self) -> None:
        while not self._link.standing.started:
            await self._link.changed.wait()
        fleet, models = self._router.fleet, self._link.standing.models.values()
        loaded = {name for model in models if model.phase == "loaded" for name in model.engines}
        while any(engine.name in loaded and not engine.info for engine in fleet.engines):
            await fleet.changed.wait()

    async def _build_frontends(self) -> None:
        for name in self._router.models:
            # Of several models, one whose tokenizer cannot be read fails only its own requests.
            with contextlib.suppress(*([BatonError] if self._config.entries else [])):
                await self._frontends.get(name)

    def _health(self, health: Endpoint) -> Endpoint:
        """The first 200 means that the engines and tokenizers of the start are loaded, and that SIGTERM drains."""

        async def handler(call: Call) -> object:
            if not self._context.is_ready:
                raise Unavailable("The server is starting.")
            if self._catalog.can_load and not self._router.leaving:
                return {"status": "ok"}
            return await health.handler(call)

        return replace(health, handler=handler)
