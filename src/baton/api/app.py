"""The ASGI app: find a request's endpoint, check its key, run it, count it and log it."""

import hashlib
import hmac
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
from baton.api.logs import log_request
from baton.api.metrics import HTTP_REQUESTS
from baton.api.openapi import openapi_endpoint
from baton.api.settings import HttpSettings
from baton.request.errors import BatonError, NotFound, Unauthorized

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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        http = Request(scope)
        call = Call(_request_id(http.headers), http)
        exchange = Exchange(call, receive, send, self._settings)
        endpoint = None
        try:
            endpoint = self._find(call)
            self._authorize(endpoint, http.headers)
        except BatonError as error:
            await exchange.fail(error)
        else:
            call.body_type = endpoint.body
            await exchange.run(endpoint)
        HTTP_REQUESTS.labels(endpoint.path if endpoint else "unknown", exchange.status).inc()
        fields = {"id": call.id, "method": http.method, "path": scope["path"][:200], "status": exchange.status}
        fields |= {"ms": round(1000 * (time.perf_counter() - started), 1), **call.log}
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

    def _authorize(self, endpoint: Endpoint, headers: Headers) -> None:
        settings = self._settings
        if endpoint.access == "cluster":
            name, keys = "cluster key", [settings.cluster_key]
        elif endpoint.access == "api" and settings.api_key:
            name, keys = "API key", [settings.api_key, settings.cluster_key]
        else:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token.strip():
            raise Unauthorized(f"This route needs the {name}. Send it as `Authorization: Bearer KEY`.")
        # Digests have one length, so the time taken tells neither the key's content nor its length.
        given = hashlib.sha256(token.encode("latin-1").strip()).digest()
        matches = [hmac.compare_digest(given, hashlib.sha256(key.strip().encode()).digest()) for key in keys if key]
        if not any(matches):
            raise Unauthorized(f"The {name} is wrong.")


def _request_id(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    return given if _CLIENT_REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
