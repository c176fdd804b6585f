"""GET /openapi.json, generated from the endpoints and the types that they decode and encode."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
from starlette.routing import compile_path

import baton
from baton.api.endpoint import Call, Endpoint
from baton.api.responses import EVENT_STREAM, ErrorReply
from baton.api.settings import HttpSettings


def openapi_endpoint(endpoints: Sequence[Endpoint], settings: HttpSettings) -> Endpoint:
    @cache
    def document() -> dict[str, Any]:
        return _describe([*endpoints, itself], settings)

    async def openapi(call: Call) -> dict[str, Any]:
        return document()

    itself = Endpoint("GET", "/openapi.json", openapi, summary="This description", access="public", quiet=True)
    return itself


def _describe(endpoints: Sequence[Endpoint], settings: HttpSettings) -> dict[str, Any]:
    types = [ErrorReply, *(kind for endpoint in endpoints for kind in (endpoint.body, endpoint.reply, endpoint.event))]
    schemas, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}", schema_hook=lambda kind: {"title": kind.__name__}
    )
    schema_of = dict(zip(types, schemas, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        operation = _operation(endpoint, schema_of)
        if endpoint.access == "cluster" or (endpoint.access == "api" and (settings.api_key or settings.keys)):
            operation["security"] = [{f"{endpoint.access}_key": []}]
        paths.setdefault(compile_path(endpoint.path)[1], {}).setdefault(endpoint.method.lower(), operation)
    bearer = {"type": "http", "scheme": "bearer"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": baton.__version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"api_key": bearer, "cluster_key": bearer}},
    }


def _operation(endpoint: Endpoint, schema_of: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    _, path, parameters = compile_path(endpoint.path)
    replies = {endpoint.media_type: {"schema": schema_of[endpoint.reply]}}
    if endpoint.event is not None:
        replies[EVENT_STREAM] = {"schema": schema_of[endpoint.event]}
    operation: dict[str, Any] = {
        "summary": endpoint.summary,
        "operationId": "_".join([endpoint.method.lower(), *re.findall(r"\w+", path)]),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in parameters
        ],
        "responses": {
            "200": {"description": "Success", "content": replies},
            "default": {"description": "An error", "content": {"application/json": {"schema": schema_of[ErrorReply]}}},
        },
    }
    if endpoint.method in ("POST", "PUT"):
        content = {"application/json": {"schema": schema_of[endpoint.body]}}
        operation["requestBody"] = {"required": endpoint.body is not Any, "content": content}
    return operation
