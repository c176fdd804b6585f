"""HTTP calls to a `baton serve` or `baton route`, whose errors come back as their own kinds."""

import json
from typing import Any, Self

import aiohttp

from baton.request.errors import BatonError, Conflict, NotFound, Problem, SetupError, Unavailable

# This process has not imported the server's finer kinds.
_KINDS = {404: NotFound, 409: Conflict, 429: Unavailable, 502: Unavailable, 503: Unavailable}


class ServerCalls:
    def __init__(self, url: str, key: str) -> None:
        self._url = url
        patience = aiohttp.ClientTimeout(sock_connect=30)  # and no other limit: running requests may take long
        self._session = aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}, timeout=patience)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def call(self, method: str, route: str, **request: Any) -> Any:
        try:
            async with self._session.request(method, self._url + route, **request) as response:
                text = await response.text(errors="replace")
        except aiohttp.ClientError as error:
            raise Unavailable(f"no answer from {self._url}: {error}") from error
        try:
            reply = json.loads(text)
            if response.ok:
                return reply
            problem = Problem(reply["error"]["code"], reply["error"]["message"], reply["error"].get("param"))
        except (ValueError, KeyError, TypeError):
            problem = Problem(BatonError.code, f"{self._url} answered {response.status}: {text[:200]!r}")
        if response.status == 404 and route.startswith("/control/") and problem.param != "model":
            raise SetupError(f"{self._url} has no control routes; start it with BATON_CLUSTER_KEY set")
        if kind := _KINDS.get(response.status):
            raise kind(problem.message, problem.param)
        raise problem.to_error()
