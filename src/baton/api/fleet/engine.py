"""/engine/*, through which another router uses this server as one engine, and GET /fleet."""

from collections.abc import AsyncGenerator
from functools import partial

import msgspec
from msgspec.structs import replace

from baton.api.endpoint import Call, Endpoint
from baton.api.responses import Stream
from baton.request.commands import EngineInfo, EngineStatus
from baton.request.errors import BatonError, Draining, EngineLost, NotFound
from baton.request.events import Failed
from baton.router import Router
from baton.router.control.commands import refresh
from baton.router.links.protocol import GenerateBody, Leaving
from baton.router.report import FleetState, merged_status

JSON_LINES = "application/x-ndjson"

_encode_lines = msgspec.json.Encoder().encode_lines


def engine_endpoints(router: Router) -> list[Endpoint]:
    async def fleet(call: Call) -> FleetState:
        return await router.state()

    get = partial(Endpoint, "GET", quiet=True)
    return [
        get("/fleet", fleet, summary="Each engine's role, load, cache and health, now", reply=FleetState),
        get("/engine/info", partial(_info, router), summary="Fingerprint, limits and tokenizer", reply=EngineInfo),
        get("/engine/status", partial(_status, router), summary="Load and totals; 503 if frozen", reply=EngineStatus),
        Endpoint(
            "POST",
            "/engine/generate",
            partial(_generate, router),
            summary="Start or continue a request of token ids; one event a line",
            body=GenerateBody,
            media_type=JSON_LINES,
        ),
    ]


async def _info(router: Router, call: Call) -> EngineInfo:
    for info in router.models.values():
        engines = router.fleet.serving(info.model)
        return replace(info, kv_tokens=sum(engine.info.kv_tokens for engine in engines if engine.info))
    raise _no_engine(router)


async def _status(router: Router, call: Call) -> EngineStatus:
    await refresh(router.fleet.engines)
    status = merged_status(router.fleet.engines)
    if status is None:
        raise _no_engine(router)
    return replace(status, state="draining") if router.leaving else status


async def _generate(router: Router, call: Call) -> Stream:
    body: GenerateBody = call.body
    if router.leaving:
        raise Draining("the server is shutting down")
    if router.models and not router.fleet.serving(body.request.model):
        raise NotFound(f"this server has {', '.join(router.models)}, not {body.request.model[:200]}", "model")
    if not any(engine.state in ("up", "draining") for engine in router.fleet.engines):
        raise _no_engine(router)
    if not router.healthy:
        raise Draining("every engine of the server is drained")
    return Stream(_lines(router, body), JSON_LINES)


async def _lines(router: Router, body: GenerateBody) -> AsyncGenerator[bytes, None]:
    generation = router.generate([body.request], body.lease, patient=False)
    router.routed.add(generation)
    begun = told = False
    try:
        async for events in generation:
            begun = True
            if router.leaving and not told:
                told = True
                yield _encode_lines([*events, Leaving()])
            else:
                yield _encode_lines(events)
    except BatonError as error:
        if not begun:
            raise
        yield _encode_lines([Failed(body.request.id, error.to_problem())])
    finally:
        generation.close()
        router.routed.remove(generation)


def _no_engine(router: Router) -> EngineLost:
    troubles = [engine.trouble for engine in router.fleet.engines if engine.trouble]
    return EngineLost(troubles[0] if troubles else "no engine is ready yet")
