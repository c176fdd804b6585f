"""The link to an engine of this command, over a `Transport`."""

import asyncio
import itertools
from collections.abc import AsyncGenerator
from typing import TypeVar

from msgspec.structs import replace

from baton.request import commands
from baton.request.commands import Command, EngineInfo, EngineStatus, Lease, Reply
from baton.request.errors import EngineLost
from baton.request.events import Event, Failed, Started, Tokens
from baton.request.generation import Request
from baton.router.links.link import Control, Link
from baton.wire import AsyncConnection, PeerLost, Transport
from baton.wire.calls import Inbox

T = TypeVar("T")


class LocalLink(Link):
    restarts = True

    def __init__(self, name: str, transport: Transport, address: str) -> None:
        self._name, self._transport, self._address = name, transport, address
        self._connection: AsyncConnection[Reply] | None = None
        self._mailboxes: dict[str, Inbox[Reply]] = {}  # of the requests and commands that await a reply
        self._ids = map(str, itertools.count())

    async def info(self) -> EngineInfo:
        return (await self._call(commands.GetInfo(next(self._ids)), commands.Described)).info

    async def status(self) -> EngineStatus:
        if self._connection is None:  # only health checks get here, one at a time
            try:
                self._connection = await self._transport.open(self._address, Reply, self._deliver, self._lost, None)
            except PeerLost as error:
                raise EngineLost(f"cannot reach {self._name}: {error.message}") from error
        return (await self._call(commands.GetStatus(next(self._ids)), commands.Measured)).status

    async def generate(self, request: Request, lease: str | None) -> AsyncGenerator[Event, None]:
        connection, mailbox = self._post(request.id, commands.Generate(request, lease))
        ended = False
        try:
            while not ended:
                for reply in await mailbox.take():
                    if type(reply) is Tokens:
                        ended = reply.finish is not None
                        yield reply
                    elif type(reply) is Started:
                        yield reply
                    elif type(reply) is Failed:
                        ended = True
                        raise reply.problem.to_error()
        finally:
            del self._mailboxes[request.id]
            if not ended:
                connection.post([commands.Cancel(request.id)])

    async def prep_recv(self, name: str, tokens: list[int]) -> Lease:
        return (await self._call(commands.PrepRecv(next(self._ids), name, tokens), commands.Reserved)).lease

    async def remote_send(self, tokens: list[int], begin: int, lease: Lease) -> None:
        command = commands.RemoteSend(next(self._ids), tokens, begin, lease)
        try:
            await self._call(command, commands.Done)
        except asyncio.CancelledError:
            if self._connection:
                self._connection.post([commands.Cancel(command.id)])
            raise

    async def release(self, name: str) -> None:
        await self._call(commands.Release(next(self._ids), name), commands.Done)

    async def control(self, command: Control) -> None:
        await self._call(replace(command, id=next(self._ids)), object)

    def let_go(self, request_id: str) -> None:
        """The engine outlives its front ends anyway."""

    async def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    async def _call(self, command: Command, expected: type[T]) -> T:
        assert not isinstance(command, commands.Generate)
        _, mailbox = self._post(command.id, command)
        try:
            reply = (await mailbox.take())[0]
        finally:
            del self._mailboxes[command.id]
        if isinstance(reply, Failed):
            raise reply.problem.to_error()
        assert isinstance(reply, expected)
        return reply

    def _post(self, reply_id: str, command: Command) -> tuple[AsyncConnection[Reply], Inbox[Reply]]:
        if self._connection is None:
            raise EngineLost(f"{self._name} has stopped")
        self._connection.post([command])
        mailbox = self._mailboxes[reply_id] = Inbox()
        return self._connection, mailbox

    def _deliver(self, replies: list[Reply]) -> None:
        for reply in replies:
            if mailbox := self._mailboxes.get(reply.id):
                mailbox.put(reply)

    def _lost(self, cause: PeerLost) -> None:
        self._connection = None
        error = EngineLost(f"{self._name} has stopped")
        for reply_id, mailbox in self._mailboxes.items():
            mailbox.put(Failed(reply_id, error.to_problem()))
        self.on_lost(error.message)
