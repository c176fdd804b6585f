"""An API worker's side of a service: pick a worker for each request, and collect what comes back."""

import asyncio
import contextlib
import itertools
from collections import deque

from baton.request.commands import Cancel
from baton.request.errors import Overloaded, Unavailable
from baton.request.events import Failed
from baton.service.messages import Closing, FromWorker, Output, Part, Read, Submit
from baton.wire import PeerLost, Transport
from baton.wire.calls import Caller

_MAX_BODY_BYTES = 256 << 20  # of all the requests that are open on one worker
_READ_BYTES = 64 << 10  # a worker hears of a client's progress in steps of this size


class Prediction:
    """One request, from its submission until its worker has ended it or it is closed."""

    def __init__(self, submit: Submit, worker: "_WorkerLink", caller: Caller[FromWorker]) -> None:
        self.id, self.size, self._worker, self._caller = submit.id, len(submit.body), worker, caller
        self._inbox = caller.begin(submit.id, submit)
        self._arrived: deque[FromWorker] = deque()
        self._read = 0

    def close(self) -> None:
        """Cancels the request, if it has not ended."""
        self._caller.end(self.id)
        if self._worker.remove(self.id):
            self._caller.connection.post([Cancel(self.id)])

    async def next(self) -> tuple[bytes, Part]:
        """What has arrived, joined. A call shows that the client has taken what the last call returned."""
        if self._read >= _READ_BYTES:
            self._caller.connection.post([Read(self.id, self._read)])
            self._read = 0
        if not self._arrived:
            try:
                self._arrived += await self._inbox.take()
            except PeerLost:
                name = self._worker.name
                raise Unavailable(f"{name} died or froze during the request, and is being restarted.") from None
        if isinstance(self._arrived[0], Failed):
            raise self._arrived[0].problem.to_error()
        pieces = []
        while self._arrived and isinstance(output := self._arrived[0], Output) and self._read < _READ_BYTES:
            self._arrived.popleft()
            self._read += len(output.data)
            pieces.append(output)
        return b"".join(piece.data for piece in pieces), pieces[-1].part


class _WorkerLink:
    """The connection to one worker, opened again whenever it is lost."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.caller: Caller[FromWorker] | None = None
        self.sizes: dict[str, int] = {}  # of the bodies of the requests that the worker has not ended, by id
        self.body_bytes = 0
        self.closing = False
        self.connected = asyncio.Event()  # at least once
        self._over = asyncio.Event()

    async def keep_connected(self, transport: Transport, address: str) -> None:
        while True:
            self._over.clear()
            self.closing = False
            with contextlib.suppress(PeerLost):
                caller = Caller[FromWorker](self._note, on_lost=lambda _: self._hang_up())
                self.caller = await caller.open(transport, address, FromWorker, None)
                self.connected.set()
                with contextlib.closing(caller):
                    await self._over.wait()
            self._hang_up()
            await asyncio.sleep(0.1)

    def remove(self, id: str) -> bool:
        if (size := self.sizes.pop(id, None)) is not None:
            self.body_bytes -= size
        if self.closing and not self.sizes:
            self._hang_up()
        return size is not None

    def _note(self, item: FromWorker) -> str:
        """Its request's id. A request stops counting when its end arrives, however slowly its client reads."""
        if isinstance(item, Closing):
            self.closing = True
            self.remove("")
            return ""
        if isinstance(item, Failed) or item.part != "more":
            self.remove(item.id)
        return item.id

    def _hang_up(self) -> None:
        self.sizes, self.body_bytes, self.caller = {}, 0, None
        self._over.set()


class Dispatcher:
    def __init__(self, transport: Transport, addresses: dict[str, str], max_requests: int) -> None:
        self._transport, self._addresses, self._max_requests = transport, addresses, max_requests
        self._workers = deque(_WorkerLink(name) for name in addresses)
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

    def submit(self, label: str, body: bytes, content_type: str) -> Prediction:
        """Send a request to the worker with the fewest. Close the result in any case."""
        self._workers.rotate()  # ties take turns
        worker = min(self._up(), key=lambda worker: len(worker.sizes), default=None)
        if worker is None or (caller := worker.caller) is None:
            raise Unavailable("No worker is ready.")
        full = len(worker.sizes) >= self._max_requests or worker.body_bytes > _MAX_BODY_BYTES
        if full or not caller.connection.has_room:
            raise Overloaded("Too many requests are waiting.")
        prediction = Prediction(Submit(str(next(self._ids)), label, body, content_type), worker, caller)
        worker.sizes[prediction.id] = prediction.size
        worker.body_bytes += prediction.size
        return prediction

    def _up(self) -> list[_WorkerLink]:
        return [worker for worker in self._workers if worker.caller and not worker.closing]
