"""Pass /v1 requests through to upstreams, under the same permits and queue as engines."""

import dataclasses
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

import aiohttp
from starlette.responses import Response

from baton.api.endpoint import Call, Endpoint, Spent
from baton.api.keys import ANYONE
from baton.api.model_names import model_names
from baton.api.responses import Stream
from baton.frontend.frontend import ModelNotFound
from baton.request.errors import BatonError, Forbidden, InvalidRequest, NotFound, Unavailable
from baton.router import Router
from baton.router.dispatch.generation import MAX_FRUITLESS_LOSSES
from baton.router.dispatch.permits import Claim, Ticket
from baton.router.links.http import describe
from baton.router.members.member import Member
from baton.router.members.upstream import Upstream
from baton.router.metrics import FAILOVERS, QUEUE_WAIT

Handler = Callable[[Call], Awaitable[Any]]

# These describe one connection, or are set again by whoever sends.
_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "content-length"}
_NOT_SENT = _HOP | {"host", "authorization", "x-api-key", "proxy-authorization", "cookie", "expect"}
_NOT_SENT |= {"accept-encoding", "content-encoding"}
_NOT_RETURNED = _HOP | {"date", "server", "x-request-id", "x-baton-engine", "set-cookie"}
_USAGE, _USAGE_BYTES = re.compile(rb'"(prompt|input|completion|output)_tokens":\s*(\d{1,12})'), 4096
_PLAIN_PATH = re.compile(r"(/+\w[\w.:-]*)+/*", re.ASCII)  # no "..", which would reach routes outside /v1


def with_upstreams(endpoints: Sequence[Endpoint], router: Router) -> list[Endpoint]:
    """The same routes, with each /v1 request going to whoever has its model."""
    proxy = _Proxy(router)

    def wrapped(endpoint: Endpoint) -> Endpoint:
        if endpoint.method == "POST" and endpoint.path.startswith("/v1/"):
            return dataclasses.replace(endpoint, handler=partial(proxy.dispatch, endpoint.handler))
        if endpoint.path.startswith("/v1/models"):
            return dataclasses.replace(endpoint, handler=partial(proxy.models, endpoint.handler))
        return endpoint

    summary = "Any other route of an upstream, such as /v1/audio/speech"
    rest = Endpoint("POST", "/v1/{route:path}", partial(proxy.dispatch, _no_such_route), summary=summary)
    return [*map(wrapped, endpoints), rest]


async def _no_such_route(call: Call) -> None:
    raise NotFound(f"There is no route {call.http.scope['path'][:200]}. /openapi.json lists what this server supports.")


class _Proxy:
    def __init__(self, router: Router) -> None:
        self._router = router

    async def models(self, own: Handler, call: Call) -> Any:
        names = {name.name for name in model_names(self._router, call)}
        cards = {name: card for upstream in self._upstreams() for name, card in upstream.models.items()}
        cards = {name: card for name, card in cards.items() if name not in names and call.may_use(name)}
        if name := call.http.path_params.get("name"):
            if cards and name not in cards and name not in names:
                raise self._not_served(call, name)
            return cards.get(name) or await own(call)
        return {"object": "list", "data": [*(await own(call)).data, *cards.values()]}

    async def dispatch(self, own: Handler, call: Call) -> Any:
        if not self._upstreams():
            return await own(call)
        model, bases = _model_of(call), {name.name: name.base for name in model_names(self._router, call)}
        candidates = partial(self._serving, model, is_own=model in bases)
        upstreams = candidates()
        if bases and (model is None or model in bases):
            engines = self._router.fleet.serving(bases.get(model or "", "")) if own is not _no_such_route else []
            if not upstreams or _least_load(engines) <= _least_load(upstreams):
                return await own(call)
        if not upstreams:
            raise self._not_served(call, model)
        if not call.may_use(model or ""):
            raise Forbidden(f"This key may not use `{(model or 'a model that is not named')[:200]}`.", "model")
        if not _PLAIN_PATH.fullmatch(call.http.scope["path"]):
            return await _no_such_route(call)
        return await self._forward(call, model, candidates)

    def _not_served(self, call: Call, model: str | None) -> BatonError:
        listed = (name for upstream in self._upstreams() for name in upstream.models if call.may_use(name))
        served = ", ".join(dict.fromkeys([*(name.name for name in model_names(self._router, call)), *listed]))
        if model is None:
            return InvalidRequest(f"`model` is required, since this server has {served}.", "model")
        return ModelNotFound(f"The model `{model[:200]}` does not exist. This server has {served}.", "model")

    def _upstreams(self) -> list[Upstream]:
        return [member for member in self._router.fleet.members.values() if isinstance(member, Upstream)]

    def _serving(self, model: str | None, is_own: bool) -> list[Upstream]:
        upstreams = self._upstreams()
        if listing := [upstream for upstream in upstreams if model in upstream.models]:
            return listing
        if is_own:
            return []
        if not self._router.models and len({frozenset(u.models) for u in upstreams if u.models}) <= 1:
            return upstreams  # they are all alike, and many servers take any name
        return [upstream for upstream in upstreams if not upstream.models and upstream.state == "up"]

    async def _forward(
        self, call: Call, model: str | None, candidates: Callable[[], list[Upstream]]
    ) -> Response | Stream:
        """This loop only looks like a generation's, with which it shares the queue and the permits.

        A reply of opaque bytes has no strategy and cannot be continued, so it is retried only before its first.
        """
        ticket, tried = Ticket(call.client), list[Member]()

        def rank(upstream: Upstream) -> tuple[bool, int, int]:
            return upstream in tried, upstream.load, upstream.last_picked

        while True:
            permit = _Permit(self._router)
            try:
                claim = Claim(ticket, [candidates], rank, permit.take)
                waited = await self._router.fleet.queue.wait(claim)
                # Only a name that an upstream has listed becomes a label, since clients can send any.
                label = model if model and permit.upstream and model in permit.upstream.models else ""
                QUEUE_WAIT.labels(label).observe(waited)
                call.spent = Spent(label, queue_seconds=waited)
                upstream = permit.upstream
                assert upstream
                call.headers["x-baton-engine"] = upstream.name
                try:
                    return await self._ask(call, upstream, permit)
                except (aiohttp.ClientError, OSError) as error:  # the client has had no byte yet
                    trouble = f"the connection to {upstream.name} failed: {describe(error)}"
                    upstream.suspect(trouble)
                    tried.append(upstream)
                    if len(tried) == MAX_FRUITLESS_LOSSES or not any(u.state == "up" for u in candidates()):
                        raise Unavailable(trouble) from error
                    FAILOVERS.inc()
            finally:
                if not permit.streaming:
                    permit.give_back()

    async def _ask(self, call: Call, upstream: Upstream, permit: "_Permit") -> Response | Stream:
        settings, query = self._router.settings, call.http.url.query
        headers = _without(call.http.headers, _NOT_SENT) | upstream.address.headers(settings.upstream_key)
        if not (settings.upstream_key or settings.api_key) and call.key is ANYONE:  # then a key is the upstream's
            headers |= {
                name: call.http.headers[name] for name in ("authorization", "x-api-key") if name in call.http.headers
            }
        url = upstream.address.url + call.http.scope["path"] + (f"?{query}" if query else "")
        response = await upstream.session.post(url, data=call.raw, headers=headers, allow_redirects=False)
        try:
            returned = _without(response.headers, _NOT_RETURNED)
            if response.content_type == "application/json":  # read whole, so that a cut reply can be tried again
                _count_usage(call, body := await response.read())
                return Response(body, response.status, returned)
            first = await response.content.readany()
            permit.streaming = True
            media_type = returned.pop("content-type", "application/octet-stream")
            return Stream(_relay(call, first, response, upstream, permit), media_type, returned, response.status)
        finally:
            if not permit.streaming:
                response.close()


class _Permit:
    def __init__(self, router: Router) -> None:
        self.upstream: Upstream | None = None
        self.streaming = False  # the stream gives it back
        self._queue = router.fleet.queue

    def take(self, members: Sequence[Member]) -> None:
        assert isinstance(members[0], Upstream)
        self.upstream = members[0]
        self.upstream.active += 1

    def give_back(self) -> None:
        if self.upstream:
            self.upstream.active -= 1
            self._queue.wake()


async def _relay(
    call: Call, chunk: bytes, response: aiohttp.ClientResponse, upstream: Upstream, permit: _Permit
) -> AsyncGenerator[bytes, None]:
    tail = b""
    try:
        while chunk:
            tail = (tail + chunk)[-_USAGE_BYTES:]
            yield chunk
            chunk = await response.content.readany()
    except (aiohttp.ClientError, OSError) as error:
        upstream.suspect(f"the connection to {upstream.name} failed: {describe(error)}")
        yield b"\n\n"  # ends an event that was cut, so that the error is one of its own
        raise Unavailable(f"{upstream.name} broke off in the middle of the reply") from error
    finally:
        response.close()
        permit.give_back()
        _count_usage(call, tail)


def _count_usage(call: Call, reply: bytes) -> None:
    """Every dialect ends with its counts. A model's own words cannot pass for them, since their quotes are escaped."""
    counts = {name: int(count) for name, count in _USAGE.findall(reply[-_USAGE_BYTES:])}
    if call.spent:
        prompt = counts.get(b"prompt", counts.get(b"input", 0))
        tokens = counts.get(b"completion", counts.get(b"output", 0))
        call.spent = dataclasses.replace(call.spent, prompt_tokens=prompt, tokens=tokens)


def _model_of(call: Call) -> str | None:
    try:
        model = call.json.get("model") if isinstance(call.json, dict) else None
    except BatonError:  # perhaps the upstream can read it
        return None
    return model if isinstance(model, str) else None


def _least_load(members: Sequence[Member]) -> float:
    return min((member.load for member in members if member.state == "up"), default=float("inf"))


def _without(headers: Mapping[str, str], names: set[str]) -> dict[str, str]:
    kept = {name.lower(): value for name, value in headers.items() if name.lower() not in names}
    return {name: value for name, value in kept.items() if value.isascii() and not name.startswith("access-control-")}
