"""The link to one model of another Baton server. The same commands go over HTTP, and the server is one engine."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from typing import TypeVar

import aiohttp
import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from baton.request.commands import (
    Described,
    EngineInfo,
    EngineStatus,
    GetInfo,
    GetStatus,
    Measured,
    PrepRecv,
    Question,
    Release,
    Reply,
    Share,
)
from baton.request.errors import BatonError, Draining, EngineLost, NotFound, Problem, Unauthorized
from baton.request.events import Event, Failed, Started, Tokens
from baton.request.generation import Request
from baton.request.revisions import Revision
from baton.request.shares import without
from baton.router.addresses import Address
from baton.router.links.http import CONNECT_SECONDS, describe
from baton.router.links.link import Link
from baton.router.links.parts import LargePart, PartTable
from baton.router.links.protocol import CommandReply, GenerateBody, Line, Offer, ShareLost, share_key
from baton.router.settings import RouterSettings

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 2  # below the server's, so that it never closes a connection as we reuse it

_encode = msgspec.json.encode
_decode_events = msgspec.json.Decoder(Line).decode_lines


class _RefusalBody(Struct):
    error: Problem


class _NoRoute(EngineLost):
    """The server is of an earlier release, or is not Baton."""


class RemoteLink(Link):
    """Of the links to one server, the one with `on_offers` keeps asking which models it has, and takes the first."""

    def __init__(
        self,
        address: Address,
        settings: RouterSettings,
        model: str = "",
        on_offers: Callable[[str, list[Offer]], None] | None = None,
    ) -> None:
        self.takes_commands, self.model = settings.cluster_key is not None, model
        self._address, self._on_offers = address, on_offers
        self._offers_interval, self._offers_due = settings.dns_interval, 0.0
        self._api_headers = address.headers(settings.api_key) | {"Content-Type": "application/json"}
        self._cluster_headers = address.headers(settings.cluster_key) | {"Content-Type": "application/json"}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),  # health checks bound the rest
        )
        self._parts = PartTable()
        self._reserving: dict[str, asyncio.Task[Reply]] = {}
        self._held: dict[str, aiohttp.ClientResponse] = {}  # a server that is leaving waits while these are open

    async def call(self, command: Question) -> Reply:
        match command:
            case GetInfo():
                return Described("", await self._fetch("/engine/info", None, EngineInfo))
            case GetStatus():
                return Measured("", await self._status())
            case PrepRecv(name=name):
                # Shielded, and awaited by its `Release`, which could overtake it on another connection.
                task = self._reserving[name] = _unwatched(asyncio.create_task(self._command(command)))
                task.add_done_callback(lambda _: self._reserving.pop(name, None))
                return await asyncio.shield(task)
            case Release(name=name) if name in self._reserving:
                await asyncio.wait([self._reserving[name]])
        return await self._command(command)

    async def generate(
        self, request: Request, lease: str | None, needs: Mapping[str, Revision]
    ) -> AsyncGenerator[Event, None]:
        with self._as_lost():
            response = await self._start(GenerateBody(request, lease, dict(needs)))
            try:
                rest, finished = b"", False
                while data := await response.content.readany():
                    lines, _, rest = (rest + data).rpartition(b"\n")
                    for event in _decode_events(lines):
                        if type(event) is Tokens:
                            finished = event.finish is not None
                            yield event
                        elif type(event) is Started:
                            yield replace(event, engine=self._address.name)
                        elif type(event) is Failed:
                            raise event.problem.to_error()
                        elif not finished and self.on_leaving():
                            raise Draining(f"{self._address.name} is shutting down")
                if not finished:
                    raise EngineLost(f"{self._address.name} ended a stream early")
            except Draining:
                self._held[request.id] = response
                raise
            finally:
                if request.id not in self._held:
                    response.close()  # at the stream's end, the connection is back in the pool already

    def let_go(self, request_id: str) -> None:
        if response := self._held.pop(request_id, None):
            response.close()

    async def close(self) -> None:
        await self._session.close()

    async def _status(self) -> EngineStatus:
        due, self._offers_due = self._offers_due, 0.0  # after any failure the server may be another
        if self._on_offers and time.monotonic() >= due:
            due = time.monotonic() + self._offers_interval
            with contextlib.suppress(_NoRoute):
                if offers := await self._fetch("/engine/models", None, list[Offer]):
                    self.model = self.model if any(offer.name == self.model for offer in offers) else offers[0].name
                    self._on_offers(self.model, offers)
        status = await self._fetch("/engine/status", None, EngineStatus)
        self._offers_due = due
        return status

    async def _start(self, body: GenerateBody) -> aiohttp.ClientResponse:
        parts = self._parts.hold(body.request)
        try:
            if parts:
                await asyncio.sleep(0)  # the other choices start in this turn of the loop
            if common := [part for part in parts if part.users > 1 or part.sent]:
                with contextlib.suppress(_NoRoute):
                    return await self._start_sharing(body, common)
            return await self._open("/engine/generate", _encode(body))
        finally:
            self._parts.drop(parts)

    async def _start_sharing(self, body: GenerateBody, parts: list[LargePart]) -> aiohttp.ClientResponse:
        for part in parts:
            part.sent = part.sent or _unwatched(asyncio.create_task(self._share(part)))
        shares: dict[str, bytes] = dict([await asyncio.shield(part.sent) for part in parts])
        body = replace(body, request=without(body.request, (part.field for part in parts)), shares=list(shares))
        try:
            return await self._open("/engine/generate", _encode(body))
        except ShareLost:
            return await self._open("/engine/generate", _encode(replace(body, attached=[*map(Raw, shares.values())])))

    async def _share(self, part: LargePart) -> tuple[str, bytes]:
        encoded = _encode(Share("", **{part.field: part.value}))
        await self._fetch("/engine/share", encoded, object)
        return share_key(encoded), encoded

    async def _command(self, command: Question) -> Reply:
        return (await self._fetch("/control/command", _encode(command), CommandReply)).reply

    async def _fetch(self, path: str, body: bytes | None, reply: type[T]) -> T:
        with self._as_lost():
            async with await self._open(path, body) as response:
                return msgspec.json.decode(await response.read(), type=reply)

    async def _open(self, path: str, body: bytes | None) -> aiohttp.ClientResponse:
        if self._session.closed:
            raise EngineLost(f"{self._address.name} has left the fleet")
        ordinary = path.startswith("/engine/")
        response = await self._session.request(
            "GET" if body is None else "POST",
            self._address.url + path,
            params={"model": self.model} if self.model else None,
            data=body,
            headers=self._api_headers if ordinary else self._cluster_headers,
            allow_redirects=False,
        )
        if response.status == 200:
            return response
        async with response:
            raise self._refusal(path, response.status, await response.read())

    def _refusal(self, path: str, status: int, body: bytes) -> BatonError:
        name = self._address.name
        if status == Unauthorized.status:  # the operator's mistake, which must not reach a client as its own 401
            if path.startswith("/engine/"):
                return EngineLost(f"{name} refused the API key")
            return BatonError(f"{name} refused the cluster key")
        if status == NotFound.status and path in ("/engine/status", "/engine/models", "/engine/share"):
            return _NoRoute(f"{name} is not a Baton server: give it as --upstream")
        try:
            return msgspec.json.decode(body, type=_RefusalBody).error.to_error()
        except msgspec.DecodeError:
            return EngineLost(f"{name} answered {path} with status {status}")

    @contextlib.contextmanager
    def _as_lost(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            raise EngineLost(f"the connection to {self._address.name} failed: {describe(error)}") from error
        except msgspec.DecodeError as error:
            raise EngineLost(f"{self._address.name} does not answer like a Baton server: {error}") from error


def _unwatched(task: asyncio.Task[T]) -> asyncio.Task[T]:
    """All who await it may be cancelled, and asyncio logs an error that nobody has looked at."""
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task
