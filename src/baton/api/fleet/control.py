"""/control/*: strategy, membership, drain, pause and weights. Each holds for all of a command's API workers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from baton.api.body import convert, parse_json
from baton.api.endpoint import Call, Endpoint
from baton.request.commands import Drain, Pause, Resume
from baton.request.errors import InvalidRequest, NotFound, Unavailable
from baton.router import Engine, Router
from baton.router.control.commands import broadcast, update_weights
from baton.router.links.link import Control
from baton.router.members.fleet import Kind
from baton.router.report import FleetState

T = TypeVar("T")
Mode = Literal["finish", "keep"]  # running requests finish first, or are kept as they stand

DRAIN_SECONDS = 30.0  # the longest that a drain's reply waits for its requests to settle elsewhere
_MAX_JSON_BYTES = 1 << 16


class StrategyBody(Struct, forbid_unknown_fields=True):
    strategy: str


class AddBody(Struct, forbid_unknown_fields=True):
    url: str
    kind: Kind = "engine"


class RemoveBody(Struct, forbid_unknown_fields=True):
    url: str


# Unknown fields are refused, because a misspelt "engine" would otherwise mean all engines.
class EnginesBody(Struct, forbid_unknown_fields=True):
    engine: str | None = None  # a name or a URL


class PauseBody(EnginesBody):
    mode: Mode = "finish"


class WeightsBody(Struct, forbid_unknown_fields=True):
    path: str | None = None  # a folder on every engine's host
    version: Annotated[int, Meta(ge=0, lt=2**62)] | None = None
    mode: Mode = "finish"
    model: str | None = None


class NewWeights(Struct):
    weight_version: int
    fingerprint: str


def control_endpoints(router: Router, has_proxy: bool) -> list[Endpoint]:
    def post(name: str, summary: str, body: Any, reply: Any = FleetState, **options: Any) -> Endpoint:
        handler = getattr(routes, name.replace("/", "_"))
        return Endpoint(
            "POST", f"/control/{name}", handler, summary=summary, body=body, reply=reply, access="cluster", **options
        )

    routes = _Routes(router, has_proxy)
    return [
        post("strategy", "Switch the strategy for new requests", StrategyBody),
        post("engines/add", "Add the servers behind a URL", AddBody),
        post("engines/remove", "Remove them, once their requests have finished", RemoveBody),
        post("drain", "Move an engine's requests away with their KV, and give it no more", EnginesBody),
        post("pause", "Start no request until /control/resume", PauseBody),
        post("resume", "Undo a pause or a drain", EnginesBody),
        post(
            "weights",
            "Serve new weights: a folder, or a safetensors file sent as application/octet-stream",
            WeightsBody,
            NewWeights,
            streams_body=True,
        ),
        post("command", "For routers: pass one command to every engine", Control, Any, quiet=True),
    ]


class _Routes:
    def __init__(self, router: Router, has_proxy: bool) -> None:
        self._router, self._has_proxy = router, has_proxy

    async def strategy(self, call: Call) -> FleetState:
        self._router.set_strategy(call.body.strategy)
        return await self._router.state()

    async def engines_add(self, call: Call) -> FleetState:
        if call.body.kind == "upstream" and not self._has_proxy:
            raise InvalidRequest("only `baton route` takes upstreams", "kind")
        self._router.add_engine(call.body.url, call.body.kind)
        await self._router.settle()
        return await self._router.state()

    async def engines_remove(self, call: Call) -> FleetState:
        self._router.remove_engine(call.body.url)
        await self._router.settle()
        return await self._router.state()

    async def drain(self, call: Call) -> FleetState:
        engines = await self._chosen(_optional_body(call, EnginesBody))
        await broadcast(engines, Drain(""))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while not all(engine.idle for engine in engines) and self._router.healthy:
                    await asyncio.sleep(0.01)
        return await self._router.state()

    async def pause(self, call: Call) -> FleetState:
        body = _optional_body(call, PauseBody)
        await broadcast(await self._chosen(body), Pause("", body.mode == "finish"))
        return await self._router.state()

    async def resume(self, call: Call) -> FleetState:
        await broadcast(await self._chosen(_optional_body(call, EnginesBody)), Resume(""))
        return await self._router.state()

    async def weights(self, call: Call) -> NewWeights:
        source: str | AsyncIterator[bytes]
        if call.http.headers.get("content-type", "").lower().startswith("application/octet-stream"):
            body, source = convert(dict(call.http.query_params), WeightsBody), call.pieces
        else:
            body = convert(parse_json(await _small_body(call)), WeightsBody)
            if not body.path:
                raise InvalidRequest("`path` is required, unless the body is application/octet-stream.", "path")
            source = body.path
        await self._router.catch_up()
        engines = self._with_model(body.model)
        with self._router.plan.alone("weight update"):
            await update_weights(engines, source, body.version, body.mode == "finish")
        async with engines[0].watched():  # asked afresh, since after a slow step the router's copy is behind
            status = await engines[0].link.status()
        return NewWeights(status.weight_version, status.fingerprint)

    async def command(self, call: Call) -> dict[str, str]:
        await broadcast(self._router.fleet.engines, call.body)
        return {}

    async def _chosen(self, body: EnginesBody) -> list[Engine]:
        await self._router.catch_up()
        if body.engine is None:
            engines = [engine for engine in self._router.fleet.engines if engine.status and not engine.leaving]
            if not engines:
                raise Unavailable("no engine is in service")
            return engines
        members = self._router.find(body.engine)
        if engines := [member for member in members if isinstance(member, Engine)]:
            return engines
        raise InvalidRequest(f"{body.engine} is an upstream, which takes no commands: remove it instead", "engine")

    def _with_model(self, model: str | None) -> list[Engine]:
        models = self._router.models
        if not models:
            raise Unavailable("no engine is in service")
        if model is None and len(models) > 1:
            raise InvalidRequest(f"`model` is required, since the fleet has {', '.join(models)}", "model")
        if model is not None and model not in models:
            raise NotFound(f"the fleet has {', '.join(models)}, not {model[:200]}", "model")
        return [engine for engine in self._router.fleet.serving(model or "") if not engine.leaving]


def _optional_body(call: Call, kind: type[T]) -> T:
    body: T = call.body if call.raw.strip() else kind()
    return body


async def _small_body(call: Call) -> bytes:
    raw = b""
    async for piece in call.pieces:
        raw += piece
        if len(raw) > _MAX_JSON_BYTES:
            raise InvalidRequest("Send a safetensors file with Content-Type: application/octet-stream.")
    return raw
