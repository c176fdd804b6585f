"""The ASGI app: find a request's endpoint, check its key, run it, count it and log it."""

import contextlib
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

import baton
from baton.api.catalog import Catalog
from baton.api.endpoint import Call, Endpoint
from baton.api.exchange import Exchange
from baton.api.keyring import Keyring
from baton.api.keys import ANYONE, ApiKey, digest, find_key
from baton.api.logs import log_request, spent_fields
from baton.api.metrics import count_call
from baton.api.openapi import openapi_endpoint
from baton.api.settings import HttpSettings
from baton.request.errors import BatonError, NotFound, RateLimited

_CLIENT_REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_SLASHES = re.compile("/+")


class MethodNotAllowed(BatonError):
    code, status = "method_not_allowed", 405


def create_app(
    endpoints: Sequence[Endpoint],
    settings: HttpSettings,
    keyring: Keyring | None = None,
    catalog: Catalog | None = None,
) -> ASGIApp:
    """Serve `endpoints`, their description at /openapi.json, and /version. The first that matches a request takes it.

    A `keyring` stands in place of the API keys in `settings`.
    """
    served = [endpoint for endpoint in endpoints if endpoint.access != "cluster" or settings.cluster_key]
    served.append(Endpoint("GET", "/version", _version, summary="Baton's version", access="public", quiet=True))
    keyring = keyring or Keyring(settings.all_keys)
    served.append(openapi_endpoint(served[:], settings))
    app = _App(served, settings, keyring, catalog or Catalog())
    if not settings.cors_origins:
        return app
    return CORSMiddleware(app, settings.cors_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])


async def _version(call: Call) -> dict[str, str]:
    return {"version": baton.__version__}


class _App:
    def __init__(
        self, endpoints: Sequence[Endpoint], settings: HttpSettings, keyring: Keyring, catalog: Catalog
    ) -> None:
        self._routes = [(compile_path(endpoint.path)[0], endpoint) for endpoint in endpoints]
        self._settings, self._keyring, self._catalog = settings, keyring, catalog
        self._cluster_keys = [ApiKey(digest(settings.cluster_key))] if settings.cluster_key else []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        http = Request(scope)
        call = Call(_request_id(http.headers), http, catalog=self._catalog)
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
            await exchange.run(endpoint, self._admitted(call))
        seconds = time.perf_counter() - started
        count_call(call, endpoint.path if endpoint else "unknown", exchange.status, seconds)
        fields = {"id": call.id, "method": http.method, "path": scope["path"][:200], "status": exchange.status}
        fields |= {"ms": round(1000 * seconds, 1), **spent_fields(call), **call.log}
        log_request(logging.DEBUG if endpoint and endpoint.quiet else logging.INFO, fields)

    @contextlib.asynccontextmanager
    async def _admitted(self, call: Call) -> AsyncIterator[None]:
        """Within it, a call has its place under its key's limits, and keeps the model that it holds."""
        key, counted = call.key, call.key.limited and call.http.method == "POST"
        try:
            if counted and (over := await self._keyring.admit(call.number, key)):
                call.headers["retry-after"] = str(over.retry_after)
                raise RateLimited(over.message)
            yield
        finally:
            self._catalog.release(call.number)
            if counted:
                tokens = call.spent.prompt_tokens + call.spent.tokens if call.spent else 0
                self._keyring.settle(call.number, key, tokens)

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

    def _authorize(self, endpoint: Endpoint, headers: Headers) -> ApiKey:
        if endpoint.access == "cluster":
            return find_key(headers, self._cluster_keys, "cluster key")
        if endpoint.access == "api" and self._keyring.required:
            return find_key(headers, [*self._keyring.keys, *self._cluster_keys], "API key")
        return ANYONE


def _request_id(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    return given if _CLIENT_REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
