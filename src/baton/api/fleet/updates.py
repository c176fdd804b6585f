"""New weights and adapters: /control/weights and /control/adapter for trainers, and vLLM's two routes for adapters."""

from functools import partial
from typing import Annotated, TypeVar

from msgspec import Meta, Struct
from starlette.responses import PlainTextResponse

from baton.api.body import convert, parse_json
from baton.api.endpoint import Call, Endpoint
from baton.api.fleet.control import Mode
from baton.api.model_names import find_model, model_names, use_model
from baton.request.commands import TensorLayout
from baton.request.errors import InvalidRequest, NotFound, Unavailable
from baton.router import Router
from baton.router.control import updates
from baton.router.control.updates import Source
from baton.router.report import describe_revisions

Version = Annotated[int, Meta(ge=0, lt=2**62)]
AdapterName = Annotated[str, Meta(min_length=1, max_length=256)]

_MAX_JSON_BYTES = 1 << 16


class UpdateBody(Struct, forbid_unknown_fields=True, kw_only=True):
    path: str | None = None  # a folder on every engine's host
    version: Version | None = None
    model: str | None = None


class WeightsBody(UpdateBody):
    mode: Mode = "finish"


class AdapterBody(UpdateBody):
    name: AdapterName


class UnloadLoraBody(Struct):
    lora_name: AdapterName


class LoadLoraBody(UnloadLoraBody):
    lora_path: Annotated[str, Meta(min_length=1)]
    load_inplace: bool = False
    model: str | None = None  # its base, where there are several


class NewWeights(Struct):
    weight_version: int
    fingerprint: str


class CurrentWeights(NewWeights):
    tensors: dict[str, TensorLayout]
    adapters: dict[str, int | None]


Body = TypeVar("Body", bound=UpdateBody)


def update_endpoints(router: Router) -> list[Endpoint]:
    routes, post = _UpdateRoutes(router), partial(Endpoint, "POST", access="cluster")
    upload = partial(post, reply=NewWeights, streams_body=True)
    as_bytes = "a folder, or a safetensors file sent as application/octet-stream"
    listing = "The current weight version, and each tensor's type and shape"
    return [
        Endpoint("GET", "/control/weights", routes.current, summary=listing, reply=CurrentWeights, access="cluster"),
        upload("/control/weights", routes.weights, summary=f"Serve new weights: {as_bytes}", body=WeightsBody),
        upload(
            "/control/adapter", routes.adapter, summary=f"Serve an adapter's next version: {as_bytes}", body=AdapterBody
        ),
        post(
            "/v1/load_lora_adapter",
            routes.load,
            summary="Serve a PEFT adapter",
            body=LoadLoraBody,
            media_type="text/plain",
        ),
        post(
            "/v1/unload_lora_adapter",
            routes.unload,
            summary="Stop serving one",
            body=UnloadLoraBody,
            media_type="text/plain",
        ),
    ]


class _UpdateRoutes:
    def __init__(self, router: Router) -> None:
        self._router, self._fleet = router, router.fleet

    async def current(self, call: Call) -> CurrentWeights:
        model = await self._base(call, call.http.query_params.get("model"))
        engine, listed = await updates.list_tensors(self._fleet, model)
        assert engine.info
        versions = describe_revisions(self._fleet, self._router.models[model])
        return CurrentWeights(versions.weight_version, engine.info.fingerprint, listed.tensors, versions.adapters)

    async def weights(self, call: Call) -> NewWeights:
        body, source = await _read(call, WeightsBody)
        model = await self._base(call, body.model)
        info = await updates.update_weights(self._fleet, model, source, body.version, body.mode == "finish")
        call.log["weight_version"] = info.weight_version
        return NewWeights(info.weight_version, info.fingerprint)

    async def adapter(self, call: Call) -> NewWeights:
        body, source = await _read(call, AdapterBody)
        model = await self._base_for(call, body.name, body.model, "name", replace=True)
        info, version = await updates.load_adapter(self._fleet, model, body.name, source, body.version, versioned=True)
        call.log["weight_version"] = version or 0
        return NewWeights(version or 0, info.adapters.get(body.name, ""))

    async def load(self, call: Call) -> PlainTextResponse:
        body: LoadLoraBody = call.body
        model = await self._base_for(call, body.lora_name, body.model, "lora_name", body.load_inplace)
        await updates.load_adapter(self._fleet, model, body.lora_name, body.lora_path)
        return PlainTextResponse(f"The adapter {body.lora_name} is loaded.")

    async def unload(self, call: Call) -> PlainTextResponse:
        name: str = call.body.lora_name
        bases = {each.name: each.base for each in model_names(self._router, call) if each.served != each.base}
        if name not in bases:
            raise NotFound(
                f"The adapter `{name}` is not loaded. This server has {', '.join(bases) or 'none'}.", "lora_name"
            )
        await updates.unload_adapter(self._fleet, await self._base(call, bases[name]), name)
        return PlainTextResponse(f"The adapter {name} is unloaded.")

    async def _base(self, call: Call, name: str | None) -> str:
        """Loaded by now. Where there is only one that generates text, it need not be named."""
        await self._router.sync()
        if name is None:
            bases = [each for each in model_names(self._router, call) if each.name == each.base]
            generating = [each.name for each in bases if not each.info or each.info.task == "generate"]
            name = generating[0] if len(generating) == 1 else None
        base = await use_model(self._router, call, find_model(self._router, call, name).base)
        if base not in self._router.models:
            raise Unavailable(f"no engine of {base} answers, so nothing was changed")
        return base

    async def _base_for(self, call: Call, adapter: str, model: str | None, field: str, replace: bool) -> str:
        if not adapter.isprintable() or adapter != adapter.strip():
            raise InvalidRequest(f"`{field}` must be printable, with no space at either end.", field)
        taken = next((each for each in model_names(self._router, call) if each.name == adapter), None)
        if taken and taken.served == taken.base:
            raise InvalidRequest(f"`{adapter}` is the name of a model. Give the adapter another.", field)
        if taken and not replace:
            raise InvalidRequest(f"The adapter `{adapter}` is loaded already. `load_inplace` replaces it.", field)
        base = await self._base(call, model or (taken.base if taken else None))
        if taken and taken.base != base:
            raise InvalidRequest(f"`{adapter}` is an adapter of `{taken.base}`. Unload it first.", field)
        return base


async def _read(call: Call, kind: type[Body]) -> tuple[Body, Source]:
    """An upload has its other fields in the query."""
    if call.http.headers.get("content-type", "").lower().startswith("application/octet-stream"):
        return convert(dict(call.http.query_params), kind), call.pieces
    raw = b""
    async for piece in call.pieces:
        raw += piece
        if len(raw) > _MAX_JSON_BYTES:
            raise InvalidRequest("Send a safetensors file with Content-Type: application/octet-stream.")
    body: Body = convert(parse_json(raw), kind)
    if not body.path:
        raise InvalidRequest("`path` is required, unless the body is application/octet-stream.", "path")
    return body, body.path
