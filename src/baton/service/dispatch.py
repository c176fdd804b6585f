"""An API worker's side of a service: pick a worker for each request, and collect what comes back."""

import asyncio
import contextlib
import itertools
from collections import deque

from baton.request.commands import Cancel
from baton.request.errors import BatonError, Overloaded, Unavailable
from baton.request.events import Failed
from baton.service.messages import Closing, FromWorker, Output, Part, Read, Submit
from baton.wire import AsyncConnection, PeerLost, Transport

_MAX_BODY_BYTES = 256 << 20  # of all the requests that are open on one worker
_READ_BYTES = 64 << 10  # a worker hears of a client's progress in steps of this size


class Ticket:
    """One open request."""

    def __init__(self, id: str, size: int, worker: "_Worker", connection: AsyncConnection[FromWorker]) -> None:
        self.id, self.size, self._worker, self._connection = id, size, worker, connection
        self._arrived: deque[Output | BatonError] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._read = 0

    def deliver(self, item: Output | BatonError) -> None:
        self._arrived.append(item)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def close(self) -> None:
        """Cancels the request, if it has not ended."""
        if self._worker.remove(self.id):
            self._connection.post([Cancel(self.id)])

    async def next(self) -> tuple[bytes, Part]:
        """What has arrived, joined. A call shows that the client has taken what the last call returned."""
        if self._read >= _READ_BYTES:
            self._connection.post([Read(self.id, self._read)])
            self._read = 0
        if not self._arrived:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if isinstance(self._arrived[0], BatonError):
            raise self._arrived[0]
        pieces = []
        while self._arrived and isinstance(output := self._arrived[0], Output) and self._read < _READ_BYTES:
            self._arrived.popleft()
            self._read += len(output.data)
            pieces.append(output)
        return b"".join(piece.data for piece in pieces), pieces[-1].part


class _Worker:
    """The connection to one worker, opened again whenever it is lost."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.connection: AsyncConnection[FromWorker] | None = None
        self.tickets: dict[str, Ticket] = {}
        self.body_bytes = 0
        self.closing = False
        self.connected = asyncio.Event()  # at least once
        self._over = asyncio.Event()

    async def keep_connected(self, transport: Transport, address: str) -> None:
        while True:
            self._over.clear()
            self.closing = False
            with contextlib.suppress(PeerLost):
                self.connection = await transport.open(address, FromWorker, self._on_items, self._on_lost, None)
                self.connected.set()
                with contextlib.closing(self.connection):
                    await self._over.wait()
            self.connection = None
            await asyncio.sleep(0.1)

    def remove(self, id: str) -> Ticket | None:
        if ticket := self.tickets.pop(id, None):
            self.body_bytes -= ticket.size
            self._hang_up_if_done()
        return ticket

    def _hang_up_if_done(self) -> None:
        if self.closing and not self.tickets:
            self.connection = None
            self._over.set()

    def _on_items(self, items: list[FromWorker]) -> None:
        for item in items:
            if isinstance(item, Closing):
                self.closing = True
                self._hang_up_if_done()
            elif isinstance(item, Failed):
                if ticket := self.remove(item.id):
                    ticket.deliver(item.problem.to_error())
            elif ticket := self.tickets.get(item.id) if item.part == "more" else self.remove(item.id):
                ticket.deliver(item)

    def _on_lost(self, _: PeerLost) -> None:
        for ticket in self.tickets.values():
            ticket.deliver(Unavailable(f"{self.name} died or froze during the request, and is being restarted."))
        self.tickets, self.body_bytes, self.connection = {}, 0, None
        self._over.set()


class Dispatcher:
    def __init__(self, transport: Transport, addresses: dict[str, str], max_requests: int) -> None:
        self._transport, self._addresses, self._max_requests = transport, addresses, max_requests
        self._workers = deque(_Worker(name) for name in addresses)
        self._ids = itertools.count()

    @property
    def workers_up(self) -> int:
        return len(self._up())

    async def all_connected(self) -> None:
        for worker in list(self._workers):
            await worker.connected.wait()

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for worker in self._workers:
                tasks.create_task(worker.keep_connected(self._transport, self._addresses[worker.name]))

    def submit(self, label: str, body: bytes, content_type: str) -> Ticket:
        """Send a request to the worker with the fewest."""
        self._workers.rotate()  # ties take turns
        worker = min(self._up(), key=lambda worker: len(worker.tickets), default=None)
        if worker is None or (connection := worker.connection) is None:
            raise Unavailable("No worker is ready.")
        if len(worker.tickets) >= self._max_requests or worker.body_bytes > _MAX_BODY_BYTES or not connection.has_room:
            raise Overloaded("Too many requests are waiting.")
        ticket = Ticket(str(next(self._ids)), len(body), worker, connection)
        connection.post([Submit(ticket.id, label, body, content_type)])
        worker.tickets[ticket.id] = ticket
        worker.body_bytes += ticket.size
        return ticket

    def _up(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.connection and not worker.closing]
