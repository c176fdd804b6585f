"""/microserving/*: the steps of a KV hand-off, one route each, with MLC-LLM's field names."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct

from baton.api.endpoint import Call, Endpoint
from baton.api.openai.bodies import CompletionBody
from baton.api.openai.completions import complete, prompts_of
from baton.api.openai.replies import Completion, Reply
from baton.api.responses import Stream
from baton.frontend import Frontends
from baton.request.errors import Conflict, EngineLost, InvalidRequest
from baton.router.links.protocol import Reservation, lease_from_text, lease_to_text
from baton.router.members.engine import position
from baton.router.members.prefixes import block_hashes

User = Annotated[str, Meta(min_length=1, max_length=512)]  # names the lease, and so ties the calls together


class PrepRecvBody(CompletionBody, kw_only=True):
    user: User
    end: int


class RemoteSendBody(CompletionBody, kw_only=True):
    begin: int
    end: int
    kv_addr_info: str
    recv_rank: int = 0  # unused: the lease has the receiver's address


class StartGenerateBody(CompletionBody, kw_only=True):
    user: User | None = None
    begin: int = 0  # a hint only: the engine knows what has arrived


class ReleaseBody(Struct, kw_only=True):
    user: User


def microserving_endpoints(frontends: Frontends) -> list[Endpoint]:
    routes, post = _Routes(frontends), partial(Endpoint, "POST", access="cluster")
    return [
        post(
            "/microserving/prep_recv",
            routes.prep_recv,
            summary="Reserve room for the KV of the prompt's tokens before `end`",
            body=PrepRecvBody,
            reply=Reservation,
        ),
        post(
            "/microserving/remote_send",
            routes.remote_send,
            summary="Compute the KV of tokens [begin, end) and send it to a reservation",
            body=RemoteSendBody,
        ),
        post(
            "/microserving/start_generate",
            routes.start_generate,
            summary="Complete a prompt, computing whatever KV did not arrive",
            body=StartGenerateBody,
            reply=Completion,
            event=Completion,
        ),
        post("/microserving/release", routes.release, summary="Give a reservation back", body=ReleaseBody),
    ]


class _Routes:
    def __init__(self, frontends: Frontends) -> None:
        self._frontends = frontends
        self._router = frontends.router
        self._generating: set[str] = set()  # by `user`

    async def prep_recv(self, call: Call) -> Reservation:
        body: PrepRecvBody = call.body
        model, tokens = await self._prompt(body)
        self._refuse_if_generating(body.user)
        engine = self._router.lease_holder(body.user, model)
        try:
            async with engine.watched():
                lease = await engine.link.prep_recv(body.user, tokens[: position(body.end, len(tokens), "end")])
        except (asyncio.CancelledError, EngineLost):  # the caller will never learn of the lease, if there is one
            self._router.fleet.spawn(engine.end_lease(body.user))
            raise
        return Reservation(lease_to_text(lease), lease.begin)

    async def remote_send(self, call: Call) -> dict[str, str]:
        body: RemoteSendBody = call.body
        model, tokens = await self._prompt(body)
        lease = lease_from_text(body.kv_addr_info)
        begin, end = position(body.begin, len(tokens), "begin"), position(body.end, len(tokens), "end")
        if begin > end:
            raise InvalidRequest(f"the range [{begin}, {end}) ends before it begins", "begin")
        engines = [engine for engine in self._router.fleet.serving(model) if engine.status]  # drained ones too
        if not engines:
            raise EngineLost("no engine is in service")
        hashes = block_hashes(tokens[:end])
        engine = min(engines, key=lambda e: (-e.prefixes.match(hashes), e.role == "decode", e.load))
        async with engine.watched():
            await engine.link.remote_send(tokens[:end], begin, lease)
        return {}

    async def start_generate(self, call: Call) -> Reply | Stream:
        body: StartGenerateBody = call.body
        position(body.begin, len((await self._prompt(body))[1]), "begin")
        with self._live(body.user):
            reply = await complete(self._frontends, call, body.user)
        if isinstance(reply, Stream):
            return replace(reply, chunks=self._while_live(body.user, reply.chunks))
        return reply

    async def release(self, call: Call) -> dict[str, str]:
        fleet = self._router.fleet
        ending = {engine: fleet.spawn(engine.end_lease(call.body.user)) for engine in fleet.engines}
        if answering := [task for engine, task in ending.items() if engine.status]:
            await asyncio.wait(answering, timeout=self._router.settings.health_timeout)
        return {}

    async def _prompt(self, body: CompletionBody) -> tuple[str, list[int]]:
        frontend = await self._frontends.get(body.model)
        prompts = await prompts_of(frontend, body)
        if len(prompts) != 1 or not prompts[0].token_ids:
            raise InvalidRequest("a hand-off takes exactly one prompt, of at least one token", "prompt")
        return frontend.info.model, prompts[0].token_ids

    def _refuse_if_generating(self, user: str | None) -> None:
        if user in self._generating:
            raise Conflict(f"a request with the user {user!r} is being generated", "user")

    @contextlib.contextmanager
    def _live(self, user: str | None) -> Iterator[None]:
        self._refuse_if_generating(user)
        names = {user} if user else set()
        self._generating |= names
        try:
            yield
        finally:
            self._generating -= names

    async def _while_live(self, user: str | None, chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(chunks):
            with self._live(user):
                async for chunk in chunks:
                    yield chunk
