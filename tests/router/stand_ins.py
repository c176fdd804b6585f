"""Engines and upstreams that do as a test says, for the rules that real ones make hard to time."""

import asyncio
import contextlib
import json
import zlib
from collections.abc import AsyncIterator, Callable

from aiohttp import web
from msgspec.structs import fields, replace

from baton.request.commands import (
    Described,
    Done,
    EngineInfo,
    EngineStatus,
    GetInfo,
    GetStatus,
    KvLease,
    Measured,
    PrepRecv,
    Release,
    RemoteSend,
    Reserved,
)
from baton.request.errors import EngineLost
from baton.request.events import Started, Tokens
from baton.request.generation import Request
from baton.router import Engine, Generation, Router, RouterSettings
from baton.router.links.link import Link

INFO = EngineInfo(
    name="", model="m", role="both", fingerprint="f", weight_version=0, backend="stand-in",
    context=4096, kv_tokens=65536, vocab_size=1000, eos_token_ids=[], files={},
)  # fmt: skip
NUMBERS = {field.name: 0 for field in fields(EngineStatus) if field.required}


def expected(request: Request) -> list[int]:
    return [zlib.crc32(repr((request.prompt, index)).encode()) % 1000 for index in range(request.max_tokens)]


def request(name: object, prompt: list[int] | None = None, max_tokens: int = 4, model: str = "m", **more) -> Request:
    return Request(id=str(name), prompt=prompt or [1, 2, 3], max_tokens=max_tokens, model=model, **more)


class StandInLink(Link):
    """Generates while `open` is set. `before_token` may raise, as an engine's fault would."""

    def __init__(self, **info: object) -> None:
        self.details = replace(INFO, **info)
        self.open = asyncio.Event()
        self.open.set()
        self.alive, self.frozen = True, False
        self.before_token: Callable[[Request, int], None] = lambda request, index: None
        self.started: list[str] = []  # the ids that clients gave
        self.running = self.most_running = 0
        self.commands = []
        self.leases: set[str] = set()
        self.sent: list[tuple[int, int]] = []

    async def status(self):
        if self.frozen:
            await asyncio.Future()
        if not self.alive:
            raise EngineLost("it is dead")
        return EngineStatus(**NUMBERS | {"state": "serving", "fingerprint": self.details.fingerprint})

    async def generate(self, request, lease, needs):
        self.leases.discard(lease)
        self.started.append(request.id.partition("~")[0])
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            yield Started(request.id, "", self.details.fingerprint, 0, 0)
            for index, token in list(enumerate(expected(request)))[len(request.output) :]:
                await asyncio.sleep(0)
                await self.open.wait()
                self.before_token(request, index)
                if index + 1 < request.max_tokens:
                    yield Tokens(request.id, [token])
        finally:
            self.running -= 1
        yield Tokens(request.id, [token], finish="length")

    async def call(self, command):
        match command:
            case GetInfo():
                return Described("", self.details)
            case GetStatus():
                return Measured("", await self.status())
            case PrepRecv():
                self.commands.append(command)
                self.leases.add(command.name)
                await asyncio.sleep(0)
                return Reserved(
                    "", KvLease(command.name, "secret", [], self.details.fingerprint, 0, len(command.tokens))
                )
            case RemoteSend():
                self.commands.append(command)
                await asyncio.sleep(0)
                self.sent.append((command.begin, len(command.tokens)))
            case Release():
                self.leases.discard(command.name)
        return Done("")

    def let_go(self, request_id):
        pass

    async def close(self):
        pass


@contextlib.asynccontextmanager
async def router_over(*links: StandInLink, **settings: object) -> AsyncIterator[Router]:
    """Its engines are named e0, e1 and so on. On leaving, it checks that nothing is still held."""
    async with Router(RouterSettings(**{"health_interval": 0.01} | settings)) as router:
        for index, link in enumerate(links):
            router.fleet.add(Engine(f"e{index}", link, router.settings))
        await until(lambda: all(engine.state == "up" for engine in router.fleet.engines))
        yield router
        await until(lambda: not any(link.running or link.leases for link in links))
        await until(lambda: all(engine.idle for engine in router.fleet.engines) and not len(router.fleet.queue))


async def tokens_of(generation: Generation) -> list[int]:
    try:
        return [t async for events in generation for e in events if isinstance(e, Tokens) for t in e.token_ids]
    finally:
        generation.close()


async def until(condition: Callable[[], object], timeout: float = 60) -> None:
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.002)


class StandInUpstream:
    """A foreign server. It streams the `user` of each request back, and holds its last event while `open` is clear."""

    def __init__(self, model: str = "foreign") -> None:
        self.model = model
        self.open = asyncio.Event()
        self.open.set()
        self.hang_up: str | None = None  # "before" or "after" the first byte
        self.seen: list[web.Request] = []
        self.users: list[str] = []
        self.running = self.most_running = 0

    @contextlib.asynccontextmanager
    async def listening(self, host: str = "127.0.0.1", port: int = 0) -> AsyncIterator["StandInUpstream"]:
        app = web.Application()
        app.add_routes([web.get("/v1/models", self._models), web.post("/{path:.*}", self._answer)])
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port).start()
            self.port = runner.addresses[0][1]
            self.url = f"http://{host}:{self.port}"
            yield self
        finally:
            await runner.cleanup()

    @staticmethod
    def stream_of(user: str) -> bytes:
        return b': odd  spacing\r\n\r\ndata:{"user":%b}\n\ndata: [DONE]\n\n' % json.dumps(user).encode()

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": self.model, "object": "model"}]})

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        self.seen.append(request)
        self.users.append(body.get("user", ""))
        if not body.get("stream") and not self.hang_up:
            usage = {"usage": body["usage"]} if "usage" in body else {}
            return web.json_response(
                {"path": request.path_qs, "model": self.model} | usage, status=body.get("status", 200)
            )
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            response, data = web.StreamResponse(headers={"content-type": "text/event-stream"}), b""
            if self.hang_up != "before":
                await response.prepare(request)
                data = self.stream_of(body["user"])
                await response.write(data[:25])
                await self.open.wait()
            if self.hang_up:
                request.transport.close()
            else:
                await asyncio.sleep(0.002)
                await response.write(data[25:])
            return response
        finally:
            self.running -= 1
