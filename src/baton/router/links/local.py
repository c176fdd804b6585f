"""The link to an engine of this command, over a `Transport`."""

import itertools
from collections.abc import AsyncGenerator, Mapping

from msgspec.structs import replace

from baton.request.commands import Cancel, Generate, GetStatus, Question, RemoteSend, Reply, Share, Unshare
from baton.request.errors import EngineLost
from baton.request.events import Event, Failed, Started, Tokens
from baton.request.generation import Request
from baton.request.revisions import Revision
from baton.request.shares import without
from baton.router.links.link import Link
from baton.router.links.parts import LargePart, PartTable
from baton.wire import PeerLost, Transport
from baton.wire.calls import Caller


class LocalLink(Link):
    restarts = True

    def __init__(self, name: str, transport: Transport, address: str) -> None:
        self._name, self._transport, self._address = name, transport, address
        self._caller: Caller[Reply] | None = None
        self._closed = False
        self._parts = PartTable()  # of this connection
        self._ids = map(str, itertools.count())

    async def call(self, command: Question) -> Reply:
        if self._caller is None and isinstance(command, GetStatus):  # only health checks get here, one at a time
            await self._connect()
        command = replace(command, id=next(self._ids))
        cancel = Cancel(command.id) if isinstance(command, RemoteSend) else None
        try:
            reply = await self._connected().call(command.id, command, cancel)
        except PeerLost:
            raise self._stopped() from None
        if isinstance(reply, Failed):
            raise reply.problem.to_error()
        return reply

    async def generate(
        self, request: Request, lease: str | None, needs: Mapping[str, Revision]
    ) -> AsyncGenerator[Event, None]:
        """`needs` is met already: the engine can fall back only by a restart, which ends the connection."""
        caller, table = self._connected(), self._parts
        parts, ended = table.hold(request), False
        try:
            for part in parts:
                self._share(caller, part)
            bare = without(request, (part.field for part in parts))
            inbox = caller.begin(request.id, Generate(bare, lease, [part.sent for part in parts]))
            while not ended:
                for reply in await inbox.take():
                    if type(reply) is Tokens:
                        ended = reply.finish is not None
                        yield reply
                    elif type(reply) is Started:
                        yield reply
                    elif type(reply) is Failed:
                        ended = True
                        raise reply.problem.to_error()
        except PeerLost:
            raise self._stopped() from None
        finally:
            caller.end(request.id)
            unshare = [Unshare(part.sent) for part in table.drop(parts) if part.sent]
            if last_words := unshare if ended else [Cancel(request.id), *unshare]:
                caller.connection.post(last_words)

    def let_go(self, request_id: str) -> None:
        """The engine outlives its front ends anyway."""

    async def close(self) -> None:
        self._closed = True
        if self._caller:
            self._caller.close()
            self._caller = None

    async def _connect(self) -> None:
        if self._closed:
            raise self._stopped()
        caller = Caller[Reply](on_lost=self._on_lost)
        try:
            self._caller = await caller.open(self._transport, self._address, Reply, None)
        except PeerLost as error:
            raise EngineLost(f"cannot reach {self._name}: {error.message}") from error
        self._parts = PartTable()

    def _connected(self) -> Caller[Reply]:
        if self._caller is None:
            raise self._stopped()
        return self._caller

    def _share(self, caller: Caller[Reply], part: LargePart) -> None:
        if part.sent is None:
            share = Share(next(self._ids), **{part.field: part.value})
            caller.connection.post([share])
            part.sent = share.id

    def _stopped(self) -> EngineLost:
        return EngineLost(f"{self._name} has stopped")

    def _on_lost(self, cause: PeerLost) -> None:
        self._caller = None
        self.on_lost(self._stopped().message)
