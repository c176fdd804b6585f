"""/microserving/*: the steps of a KV hand-off, one route each, with MLC-LLM's field names."""

import base64
import contextlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from baton.api.dialect import frontend_for
from baton.api.endpoint import Call, Endpoint
from baton.api.openai.bodies import CompletionBody
from baton.api.openai.completions import complete, prompts_of
from baton.api.openai.replies import Completion, Envelope
from baton.api.responses import Stream
from baton.frontend import Frontends, Options
from baton.request.commands import KvLease, PrepRecv, Release, RemoteSend, Reserved
from baton.request.errors import Conflict, InvalidRequest
from baton.request.generation import Request
from baton.router.control.relay import relay
from baton.router.members.engine import position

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


class Reservation(Struct, frozen=True):
    kv_append_metadata: str
    prefix_matched_length: int


def lease_to_text(lease: KvLease) -> str:
    return base64.urlsafe_b64encode(msgspec.msgpack.encode(lease)).decode()


def lease_from_text(text: str) -> KvLease:
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(text), type=KvLease)
    except (ValueError, msgspec.DecodeError):
        raise InvalidRequest("kv_addr_info is not the kv_append_metadata of a prep_recv", "kv_addr_info") from None


def microserving_endpoints(frontends: Frontends) -> list[Endpoint]:
    routes, post = _MicroservingRoutes(frontends), partial(Endpoint, "POST", access="cluster")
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


class _MicroservingRoutes:
    def __init__(self, frontends: Frontends) -> None:
        self._frontends = frontends
        self._fleet = frontends.router.fleet
        self._generating: set[str] = set()  # by `user`

    async def prep_recv(self, call: Call) -> Reservation:
        body: PrepRecvBody = call.body
        request = await self._request(call)
        self._refuse_if_generating(body.user)
        tokens = request.prompt[: position(body.end, len(request.prompt), "end")]
        command = PrepRecv("", body.user, tokens, request.adapter, request.cache_salt)
        reply = await relay(self._fleet, request.model, command)
        assert isinstance(reply, Reserved)
        return Reservation(lease_to_text(reply.lease), reply.lease.begin)

    async def remote_send(self, call: Call) -> dict[str, str]:
        body: RemoteSendBody = call.body
        request, lease = await self._request(call), lease_from_text(body.kv_addr_info)
        begin, end = position(body.begin, len(request.prompt), "begin"), position(body.end, len(request.prompt), "end")
        if begin > end:
            raise InvalidRequest(f"the range [{begin}, {end}) ends before it begins", "begin")
        command = RemoteSend("", request.prompt[:end], begin, lease, request.adapter, request.cache_salt)
        await relay(self._fleet, request.model, command)
        return {}

    async def start_generate(self, call: Call) -> Envelope | Stream:
        body: StartGenerateBody = call.body
        position(body.begin, len((await self._request(call)).prompt), "begin")
        with self._live(body.user):
            reply = await complete(self._frontends, call, body.user)
        if isinstance(reply, Stream):
            return replace(reply, chunks=self._while_live(body.user, reply.chunks))
        return reply

    async def release(self, call: Call) -> dict[str, str]:
        await relay(self._fleet, "", Release("", call.body.user))
        return {}

    async def _request(self, call: Call) -> Request:
        """With the prompt and the namespace that `start_generate` will have."""
        frontend = await frontend_for(self._frontends, call, call.body.model)
        prompts = await prompts_of(frontend, call.body)
        if len(prompts) != 1 or not prompts[0].token_ids:
            raise InvalidRequest("a hand-off takes exactly one prompt, of at least one token", "prompt")
        make = frontend.request_maker(Options(cache_salt=call.body.cache_salt or ""))
        return make(id="", prompt=prompts[0].token_ids, max_tokens=0)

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
