"""The link to another Baton server, over HTTP."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from typing import Any, TypeVar

import aiohttp
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from baton.request.commands import EngineInfo, EngineStatus, Lease
from baton.request.errors import BatonError, Draining, EngineLost, Problem, Unauthorized
from baton.request.events import Event, Failed, Started, Tokens
from baton.request.generation import Request
from baton.router.addresses import Address
from baton.router.links.http import CONNECT_SECONDS, describe
from baton.router.links.link import Control, Link
from baton.router.links.protocol import GenerateBody, Line, Reservation, lease_from_text, lease_to_text
from baton.router.settings import RouterSettings

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 2  # below the server's, so that it never closes a connection as we reuse it

_decode_events = msgspec.json.Decoder(Line).decode_lines


class _ErrorReply(Struct):
    error: Problem


class RemoteLink(Link):
    def __init__(self, address: Address, settings: RouterSettings) -> None:
        self.moves_kv = settings.cluster_key is not None
        self._address = address
        self._api_headers = address.headers(settings.api_key) | {"Content-Type": "application/json"}
        self._cluster_headers = address.headers(settings.cluster_key) | {"Content-Type": "application/json"}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),  # health checks bound the rest
        )
        self._reserving: dict[str, asyncio.Task[Reservation]] = {}
        self._held: dict[str, aiohttp.ClientResponse] = {}  # a server that is leaving waits while these are open

    async def info(self) -> EngineInfo:
        return await self._call("/engine/info", None, EngineInfo)

    async def status(self) -> EngineStatus:
        return await self._call("/engine/status", None, EngineStatus)

    async def generate(self, request: Request, lease: str | None) -> AsyncGenerator[Event, None]:
        with self._as_lost():
            response = await self._open("/engine/generate", msgspec.json.encode(GenerateBody(request, lease)))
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

    async def prep_recv(self, name: str, tokens: list[int]) -> Lease:
        # Shielded, and awaited by `release`: on another connection, a release could overtake it.
        call = self._microserve("prep_recv", Reservation, user=name, prompt=tokens, end=len(tokens))
        task = self._reserving[name] = asyncio.create_task(call)
        task.add_done_callback(lambda _: (self._reserving.pop(name, None), task.cancelled() or task.exception()))
        return lease_from_text((await asyncio.shield(task)).kv_append_metadata)

    async def remote_send(self, tokens: list[int], begin: int, lease: Lease) -> None:
        fields = {"prompt": tokens, "begin": begin, "end": len(tokens), "kv_addr_info": lease_to_text(lease)}
        await self._microserve("remote_send", object, user=lease.name, **fields)

    async def release(self, name: str) -> None:
        if name in self._reserving:
            await asyncio.wait([self._reserving[name]])
        await self._microserve("release", object, user=name)

    async def control(self, command: Control) -> None:
        await self._call("/control/command", msgspec.json.encode(command), object)

    def let_go(self, request_id: str) -> None:
        if response := self._held.pop(request_id, None):
            response.close()

    async def close(self) -> None:
        await self._session.close()

    async def _microserve(self, verb: str, reply: type[T], **fields: Any) -> T:
        return await self._call(f"/microserving/{verb}", msgspec.json.encode(fields), reply)

    async def _call(self, path: str, body: bytes | None, reply: type[T]) -> T:
        with self._as_lost():
            async with await self._open(path, body) as response:
                return msgspec.json.decode(await response.read(), type=reply)

    async def _open(self, path: str, body: bytes | None) -> aiohttp.ClientResponse:
        ordinary = path.startswith("/engine/")
        response = await self._session.request(
            "GET" if body is None else "POST",
            self._address.url + path,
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
        if status == 404 and path == "/engine/status":
            return EngineLost(f"{name} is not a Baton server: give it as --upstream")
        try:
            return msgspec.json.decode(body, type=_ErrorReply).error.to_error()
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
