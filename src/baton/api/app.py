"""The ASGI app: find a request's endpoint, check its key, run it, count it and log it."""

import logging
import re
import secrets
import time
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.endpoint import Call, Endpoint
from baton.api.exchange import Exchange
from baton.api.keys import ANYONE, Key, digest, find_key
from baton.api.logs import log_request, spent_fields
from baton.api.metrics import count_call
from baton.api.openapi import openapi_endpoint
from baton.api.settings import HttpSettings
from baton.request.errors import BatonError, NotFound

_CLIENT_REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_SLASHES = re.compile("/+")


class MethodNotAllowed(BatonError):
    code, status = "method_not_allowed", 405


def create_app(endpoints: Sequence[Endpoint], settings: HttpSettings) -> ASGIApp:
    """Serve `endpoints`, and their description at /openapi.json. The first that matches a request takes it."""
    served = [endpoint for endpoint in endpoints if endpoint.access != "cluster" or settings.cluster_key]
    app = _App([*served, openapi_endpoint(served, settings)], settings)
    if not settings.cors_origins:
        return app
    return CORSMiddleware(app, settings.cors_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])


class _App:
    def __init__(self, endpoints: Sequence[Endpoint], settings: HttpSettings) -> None:
        self._routes = [(compile_path(endpoint.path)[0], endpoint) for endpoint in endpoints]
        self._settings = settings
        self._keys = [*settings.keys, *([Key(digest(settings.api_key))] if settings.api_key else [])]
        self._cluster_keys = [Key(digest(settings.cluster_key))] if settings.cluster_key else []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        http = Request(scope)
        call = Call(_request_id(http.headers), http)
        exchange = Exchange(call, receive, send, self._settings)
        endpoint = None
        try:
            endpoint = self._find(call)
            exchange.error_shape = endpoint.error_shape
            call.key = self._authorize(endpoint, http.headers)
        except BatonError as error:
            await exchange.fail(error)
        else:
            call.body_type = endpoint.body
            await exchange.run(endpoint)
        seconds = time.perf_counter() - started
        count_call(call, endpoint.path if endpoint else "unknown", exchange.status, seconds)
        fields = {"id": call.id, "method": http.method, "path": scope["path"][:200], "status": exchange.status}
        fields |= {"ms": round(1000 * seconds, 1), **spent_fields(call), **call.log}
        log_request(logging.DEBUG if endpoint and endpoint.quiet else logging.INFO, fields)

    def _find(self, call: Call) -> Endpoint:
        scope = call.http.scope
        path = _SLASHES.sub("/", scope["path"]).rstrip("/") or "/"  # base URLs are joined in many ways
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        allowed = []
        for pattern, endpoint in self._routes:
            if match := pattern.fullmatch(path):
                if endpoint.method == method:
                    scope["path_params"] = match.groupdict()
                    return endpoint
                allowed.append(endpoint.method)
        if allowed:
            call.headers["allow"] = ", ".join(allowed)
            raise MethodNotAllowed(f"{path[:200]} takes {' or '.join(allowed)}, not {method}.")
        known = {endpoint.path for _, endpoint in self._routes}
        meant = sorted(known & {f"/v1{path}", path.removeprefix("/v1")})
        hint = f"Did you mean {meant[0]}?" if meant else "/openapi.json lists what this server supports."
        raise NotFound(f"There is no route {path[:200]}. {hint}")

    def _authorize(self, endpoint: Endpoint, headers: Headers) -> Key:
        if endpoint.access == "cluster":
            return find_key(headers, self._cluster_keys, "cluster key")
        if endpoint.access == "api" and self._keys:
            return find_key(headers, [*self._keys, *self._cluster_keys], "API key")
        return ANYONE


def _request_id(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    return given if _CLIENT_REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
