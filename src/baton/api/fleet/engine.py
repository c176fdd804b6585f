"""/engine/*, through which another router uses each model of this server as one engine, and GET /fleet."""

import time
from collections.abc import AsyncGenerator, Iterable
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from baton.api.endpoint import Call, Endpoint, Spent
from baton.api.fleet.bodies import routers_body
from baton.api.fleet.shares import ShareTable
from baton.api.model_names import find_model, model_names, use_model
from baton.api.responses import Stream
from baton.frontend.run import Times
from baton.request.commands import EngineInfo, EngineStatus
from baton.request.errors import BatonError, Draining, EngineLost, InvalidRequest, NotFound, Unavailable
from baton.request.events import Event, Failed, Started
from baton.request.generation import Request
from baton.request.shares import with_shares
from baton.router import Router
from baton.router.control.commands import refresh
from baton.router.links.protocol import GenerateBody, Leaving, NotLoaded, Offer
from baton.router.members.engine import Engine
from baton.router.report import FleetState, merged_status

JSON_LINES = "application/x-ndjson"

_encode_lines = msgspec.json.Encoder().encode_lines


def engine_endpoints(router: Router) -> list[Endpoint]:
    routes, get = _EngineRoutes(router), partial(Endpoint, "GET", quiet=True)
    return [
        get("/fleet", routes.fleet, summary="Each engine's role, load, cache and health, now", reply=FleetState),
        get("/engine/models", routes.models, summary="The values of `model` for the next two", reply=list[Offer]),
        get("/engine/info", routes.info, summary="Fingerprint, limits and tokenizer", reply=EngineInfo),
        get("/engine/status", routes.status, summary="Load and totals; 503 if frozen", reply=EngineStatus),
        Endpoint("POST", "/engine/share", routes.share, summary="A large part of the next requests", quiet=True),
        Endpoint(
            "POST",
            "/engine/generate",
            routes.generate,
            summary="Start or continue a request of token ids; one event a line",
            body=GenerateBody,
            media_type=JSON_LINES,
        ),
    ]


class _EngineRoutes:
    def __init__(self, router: Router) -> None:
        self._router, self._fleet, self._shares = router, router.fleet, ShareTable()

    async def fleet(self, call: Call) -> FleetState:
        state = await self._router.state()
        if call.key.models is not None:
            bases = {name.base for name in model_names(self._router, call)}
            state.engines = [m for m in state.engines if any(n in bases or call.may_use(n) for n in m.models)]
            state.models = {name: versions for name, versions in state.models.items() if name in bases}
            for member in state.engines:
                member.adapters = list(filter(call.may_use, member.adapters))
                member.status = member.status and replace(member.status, revisions={})
            for versions in state.models.values():
                versions.adapters = {name: own for name, own in versions.adapters.items() if call.may_use(name)}
        return state

    async def models(self, call: Call) -> list[Offer]:
        names = model_names(self._router, call)
        return [
            Offer(
                base,
                tuple(name.name for name in names if name.served == base != name.name),
                tuple(name.name for name in names if name.base == base != name.served),
            )
            for base in dict.fromkeys(name.base for name in names)
        ]

    async def info(self, call: Call) -> EngineInfo:
        model = self._model(call)
        await call.catalog.hold(call.number, model)
        engines = self._fleet.serving(model)
        await refresh([engine for engine in engines if engine.lacking()])  # another API worker has made an update
        if (info := self._router.models.get(model)) is None:
            raise _no_engine(self._fleet.engines)
        adapters = {name: fingerprint for name, fingerprint in info.adapters.items() if call.may_use(name)}
        return replace(info, adapters=adapters, kv_tokens=sum(e.info.kv_tokens for e in engines if e.info))

    async def status(self, call: Call) -> EngineStatus:
        model = self._model(call)
        await refresh(engines := self._fleet.serving(model))
        if status := merged_status(self._fleet, model):
            return replace(status, state="draining") if self._router.leaving else status
        entry = call.catalog.entries.get(model)
        unloaded = all(engine.state == "unloaded" for engine in engines) if engines else entry and not entry.stays
        if unloaded and not self._router.leaving:
            raise NotLoaded(f"{model} is not loaded")
        raise _no_engine(engines)

    async def share(self, call: Call) -> dict[str, str]:
        self._shares.add(call.raw)
        return {}

    async def generate(self, call: Call) -> Stream:
        body: GenerateBody = routers_body(call, GenerateBody)
        if self._router.leaving:
            raise Draining("the server is shutting down")
        request = with_shares(body.request, self._shares.of(body))
        try:
            name = await use_model(self._router, call, request.adapter or request.model)
            model = find_model(self._router, call, name).base
            if request.adapter and request.model not in ("", model):
                raise NotFound(f"{request.model[:200]} has no adapter {name}", "model")
            request = replace(request, model=model, adapter="" if name == model else name)
            await self._check_able(request, body)
            _check_sizes(request, self._fleet.serving(model))
        except Unavailable as error:  # the sender has other servers to try
            raise error if isinstance(error, Draining) else EngineLost(error.message) from None
        except NotFound as error:
            raise EngineLost(error.message) if request.adapter and body.needs.get(request.adapter) else error from None
        if call.cache_group or (call.client and request.cache_salt):  # it must not name another key's cache
            request = replace(request, cache_salt=f"{call.cache_group}:{request.cache_salt}")
        if call.cache_group or call.key.limited:  # under any other key, the sender's own clients stay apart
            request = replace(request, client=call.client)
        return Stream(self._lines(call, request, body.lease), JSON_LINES)

    def _model(self, call: Call) -> str:
        """The one in the query, or else the first."""
        bases, named = [name.base for name in model_names(self._router, call)], call.http.query_params.get("model")
        if not bases:
            raise _no_engine(self._fleet.engines)
        if named and named not in bases:
            raise EngineLost(f"the server has no model {named[:200]}")
        return named or bases[0]

    async def _check_able(self, request: Request, body: GenerateBody) -> None:
        def meets_needs() -> bool:
            return any(all(engine.has(*need) for need in body.needs.items()) for engine in engines)

        engines = self._fleet.serving(request.model)
        if not any(engine.status for engine in engines):
            raise _no_engine(engines)
        if not meets_needs():
            await refresh(engines)
            if not meets_needs():
                raise EngineLost("the server lacks the fleet's current weights or adapter")
        able = self._fleet.able(request.model, request.adapter)
        if able and not any(engine.worth_waiting_for(False) for engine in able):
            drained = any(engine.state == "draining" for engine in able)
            raise Draining("every engine of the server is drained") if drained else _no_engine(engines)

    async def _lines(self, call: Call, request: Request, lease: str | None) -> AsyncGenerator[bytes, None]:
        router, tally = self._router, _Tally(request)
        generation = router.generate([request], lease, patient=False)
        router.routed.add(generation)
        begun = told = False
        try:
            async for events in generation:
                begun = True
                tally.add(events)
                if router.leaving and not told:
                    told = True
                    yield _encode_lines([*events, Leaving()])
                else:
                    yield _encode_lines(events)
        except BatonError as error:
            if not begun:
                raise
            call.log["error"] = error.code
            yield _encode_lines([Failed(request.id, error.to_problem())])
        finally:
            generation.close()
            router.routed.remove(generation)
            tally.report(call, generation.engines)


class _Tally:
    """What one request took, for the log, the metrics and its key's limit."""

    def __init__(self, request: Request) -> None:
        self._request, self._times = request, Times()
        self._cached: int | None = None
        self._tokens = 0
        self._finish: str | None = None

    def add(self, events: list[Event]) -> None:
        now = time.perf_counter()
        for event in events:
            if isinstance(event, Started):
                self._times.start(event, now)
                self._cached = event.cached_tokens if self._cached is None else self._cached
            else:
                self._times.advance(now)
                self._tokens, self._finish = self._tokens + len(event.token_ids), event.finish

    def report(self, call: Call, engines: list[str]) -> None:
        request, times = self._request, self._times
        call.spent = Spent(
            request.adapter or request.model,
            prompt_tokens=0 if self._cached is None else len(request.prompt) + len(request.output),
            cached_tokens=self._cached or 0,
            tokens=self._tokens,
            queue_seconds=times.queue_seconds,
            prompt_seconds=times.prompt_seconds,
            reply_seconds=times.reply_seconds,
        )
        fields: dict[str, Any] = {"engine": ",".join(engines), "finish": self._finish}
        call.log |= {name: value for name, value in fields.items() if value}


def _check_sizes(request: Request, engines: list[Engine]) -> None:
    """The engine checks all of it. What cannot fit stops here, where it holds no step up."""
    infos = [engine.info for engine in engines if engine.info]
    context, vocabulary = max(info.context for info in infos), max(info.vocab_size for info in infos)
    for name, size, limit in (
        ("prompt", len(request.prompt) + len(request.output), context),
        ("logit_bias", len(request.sampling.logit_bias), vocabulary),
        ("stop_token_ids", len(request.stop_token_ids), vocabulary),
    ):
        if size > limit:
            raise InvalidRequest(f"`{name}` has {size} tokens, and can have at most {limit}", name)


def _no_engine(engines: Iterable[Engine]) -> EngineLost:
    return EngineLost(next((engine.trouble for engine in engines if engine.trouble), "no engine is ready yet"))
