"""`baton route`: the front end over servers elsewhere. It is one process, so its limits are exact."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from baton.cli.config_file import ConfigOption
from baton.cli.front import announce
from baton.cli.options import HttpFlags, cluster_key, flag
from baton.request.errors import SetupError

if TYPE_CHECKING:
    from baton.cli.route_config import RouteConfig
    from baton.router import Router

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QueueFlags:
    max_conns: Annotated[
        int | None, flag("Queue", "Requests at once on each engine or upstream. Default: no limit.", min=1)
    ] = None
    queue: Annotated[int, flag("Queue", "Requests that may wait; more get a 429.", min=0)] = 1024
    queue_timeout: Annotated[float, flag("Queue", "Seconds to wait for room or a restart; then a 503.", min=0.001)] = 60


def route(
    http: HttpFlags,
    limits: QueueFlags,
    engine: Annotated[
        list[str] | None, flag("Fleet", "A Baton server's URL; a DNS name stands for all its addresses. Repeatable.")
    ] = None,
    upstream: Annotated[list[str] | None, flag("Fleet", "Any other OpenAI-compatible server. Repeatable.")] = None,
    strategy: Annotated[
        str, flag("Fleet", "least-conn, round-robin, cache-aware, disaggregated, balanced or FILE.py:NAME.")
    ] = "least-conn",
    engine_key: Annotated[str | None, flag("Fleet", "The engines' API key. Default: --api-key.")] = None,
    upstream_key: Annotated[str | None, flag("Fleet", "The upstreams' API key.")] = None,
    health_timeout: Annotated[
        float, flag("Fleet", "Seconds of silence until an engine's requests move elsewhere.", min=1)
    ] = 11,
    sampling_defaults: Annotated[
        str | None, flag("Model", """JSON for settings that a request leaves out: '{"top_p": 0.9}'.""")
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Spread requests over other servers, and carry them on when one is lost.

    \b
    Examples:
      baton route --engine http://a:8000 --engine http://b:8000 --strategy cache-aware
      baton route --upstream http://127.0.0.1:8080 --max-conns 1

    Set BATON_CLUSTER_KEY, here and on the engines, to move KV and to turn on the control routes.
    """
    import uvloop

    from baton.cli.route_config import RouteConfig
    from baton.router import Router, RouterSettings
    from baton.router.strategies import SPLITTING

    http.start_logging()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    key, team = cluster_key(), RouteConfig(http, config)
    if not (engine or upstream or key):
        raise SetupError("give --engine URL or --upstream URL, or set BATON_CLUSTER_KEY to add them later")
    settings = RouterSettings(
        strategy=strategy,
        max_conns=limits.max_conns,
        queue=limits.queue,
        queue_timeout=limits.queue_timeout,
        health_timeout=health_timeout,
        api_key=engine_key or http.api_key or key,
        cluster_key=key,
        upstream_key=upstream_key,
    )
    router = Router(settings)
    engines = [router.add_engine(url) for url in _urls(engine)]
    upstreams = [router.add_engine(url, "upstream") for url in _urls(upstream)]
    if engines and not key and strategy in SPLITTING:
        log.warning("no KV can move without BATON_CLUSTER_KEY, so the decoding engines compute their own prompts")
    facts = {"engines": ", ".join(engines), "upstreams": ", ".join(upstreams), "strategy": strategy}
    with http.listen() as listener:
        uvloop.run(_serve(router, listener, http, team, sampling_defaults, {k: v for k, v in facts.items() if v}))


def _urls(values: list[str] | None) -> list[str]:
    """A variable holds several, between commas or spaces."""
    return [url for value in values or () for url in value.replace(",", " ").split()]


async def _serve(
    router: "Router",
    listener: socket.socket,
    http: HttpFlags,
    team: "RouteConfig",
    defaults: str | None,
    facts: dict[str, str],
) -> None:
    from baton.api.app import create_app
    from baton.api.fleet import fleet_endpoints
    from baton.api.fleet.catalog import OfferedCatalog
    from baton.api.fleet.proxy import with_upstreams
    from baton.api.openai import llm_endpoints
    from baton.api.page import page_endpoints
    from baton.api.server import serve
    from baton.cli.model_defaults import model_defaults
    from baton.frontend import Frontends, parse_defaults

    parsed, stop = parse_defaults(defaults), asyncio.Event()
    frontends = Frontends(router, parsed, model_defaults(parsed, team.model_defaults))
    endpoints = [
        *fleet_endpoints(frontends, has_proxy=True),  # first, since the next take every other route under /v1
        *with_upstreams(llm_endpoints(frontends), router),
        *page_endpoints(),
    ]
    app = create_app(endpoints, team.http, team.keyring, OfferedCatalog(router, team.entries))
    team.follow_sighup()

    def on_signal() -> None:
        log.info("stopping: running requests get %g s; a second signal ends them now", http.drain_timeout)
        stop.set()
        for caught in (signal.SIGINT, signal.SIGTERM):
            signal.signal(caught, signal.SIG_DFL)

    async def warm_up() -> None:
        await router.ready()
        for model in router.models:
            with contextlib.suppress(Exception):  # a request would meet the same fault, and report it
                await frontends.get(model)

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    async with router:
        await router.settle()
        router.fleet.spawn(warm_up())
        names = [name for member in router.fleet.members.values() for name in member.model_names] or ["MODEL"]
        example = {"model": names[0], "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
        announce(listener, http, facts, "/v1/chat/completions", example, keyed=team.keyring.required)
        await serve(app, [listener], team.http, stop)
