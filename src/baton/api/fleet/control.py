"""/control/*: strategy, membership, drain and pause. Each holds for all of a command's API workers."""

import asyncio
import contextlib
from typing import Any, Literal, TypeVar

from msgspec import Struct

from baton.api.endpoint import Call, Endpoint
from baton.api.fleet.bodies import routers_body
from baton.api.model_names import find_model
from baton.request.commands import Drain, LoadAdapter, Pause, Relayed, Resume, StageWeights, UploadWeights
from baton.request.errors import InvalidRequest
from baton.router import Engine, Router
from baton.router.control.commands import set_hold
from baton.router.control.plan import MemberKind
from baton.router.control.relay import relay
from baton.router.links.protocol import CommandReply
from baton.router.report import FleetState

T = TypeVar("T")
Mode = Literal["finish", "keep"]  # running requests finish first, or are kept as they stand

DRAIN_SECONDS = 30.0  # the longest that a drain's reply waits for its requests to settle elsewhere


class StrategyBody(Struct, forbid_unknown_fields=True):
    strategy: str


class AddBody(Struct, forbid_unknown_fields=True):
    url: str
    kind: MemberKind = "engine"


class RemoveBody(Struct, forbid_unknown_fields=True):
    url: str


# Unknown fields are refused, because a misspelt "engine" would otherwise mean all engines.
class EnginesBody(Struct, forbid_unknown_fields=True):
    engine: str | None = None  # a name or a URL
    model: str | None = None


class PauseBody(EnginesBody):
    mode: Mode = "finish"


def control_endpoints(router: Router, has_proxy: bool) -> list[Endpoint]:
    def post(name: str, summary: str, body: Any, reply: Any = FleetState, **options: Any) -> Endpoint:
        handler = getattr(routes, name.replace("/", "_"))
        return Endpoint(
            "POST", f"/control/{name}", handler, summary=summary, body=body, reply=reply, access="cluster", **options
        )

    routes = _ControlRoutes(router, has_proxy)
    return [
        post("strategy", "Switch the strategy for new requests", StrategyBody),
        post("engines/add", "Add the servers behind a URL", AddBody),
        post("engines/remove", "Remove them, once their requests have finished", RemoveBody),
        post("drain", "Move an engine's requests away with their KV, and give it no more", EnginesBody),
        post("pause", "Start no request until /control/resume", PauseBody),
        post("resume", "Undo a pause or a drain", EnginesBody),
        post("command", "For routers: pass one command to a model's engines", Relayed, Any, quiet=True),
    ]


class _ControlRoutes:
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
        engines = await self._chosen(call, _optional_body(call, EnginesBody))
        await set_hold(self._router.plan, engines, Drain(""))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while not all(engine.idle for engine in engines) and self._router.healthy:
                    await asyncio.sleep(0.01)
        return await self._router.state()

    async def pause(self, call: Call) -> FleetState:
        body = _optional_body(call, PauseBody)
        await set_hold(self._router.plan, await self._chosen(call, body), Pause("", body.mode == "finish"))
        return await self._router.state()

    async def resume(self, call: Call) -> FleetState:
        await set_hold(self._router.plan, await self._chosen(call, _optional_body(call, EnginesBody)), Resume(""))
        return await self._router.state()

    async def command(self, call: Call) -> CommandReply:
        command, model = routers_body(call, Relayed), call.http.query_params.get("model", "")
        if isinstance(command, UploadWeights | StageWeights | LoadAdapter):  # a model in an update is not idle
            await call.catalog.hold(call.number, model)
        return CommandReply(await relay(self._router.fleet, model, command))

    async def _chosen(self, call: Call, body: EnginesBody) -> list[Engine]:
        await self._router.sync()
        if body.engine is None:
            engines = [engine for engine in self._router.fleet.engines if not engine.leaving]
        elif not (engines := [member for member in self._router.find(body.engine) if isinstance(member, Engine)]):
            raise InvalidRequest(f"{body.engine} is an upstream, which takes no commands: remove it instead", "engine")
        if body.model is None:
            return engines
        model = find_model(self._router, call, body.model).base
        return [engine for engine in engines if engine.model == model]


def _optional_body(call: Call, kind: type[T]) -> T:
    body: T = call.body if call.raw.strip() else kind()
    return body
