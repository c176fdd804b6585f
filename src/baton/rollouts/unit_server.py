"""A storage unit's process. Clients write and read; the ledger says what to drop."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from baton.request.errors import BatonError, InvalidRequest, SetupError
from baton.rollouts import messages as m
from baton.rollouts.disk_store import DiskStore
from baton.rollouts.store import MemoryStore
from baton.wire import Connection, Listener, Lost, PeerLost, create_transport, wait
from baton.workers import Context


@dataclass(frozen=True)
class UnitConfig:
    ledger: str
    host: str | None  # None: the address at which Ray knows this machine
    key: str | None
    encrypt: bool
    data: Path | None = None  # the queue's folder, which has one for each unit


def run_unit(config: UnitConfig, context: Context) -> None:
    """A unit in memory ends if it loses the ledger, which has written it off. One on disk joins again."""
    transport = create_transport(key=config.key, encrypt=config.encrypt)
    store = DiskStore(config.data / context.name) if config.data else MemoryStore()
    address = f"tcp://{config.host or context.host}:0"
    with contextlib.closing(store), transport.listen(address, tuple[int, m.WritePieces | m.ReadSpans]) as clients:
        context.on_stop(clients.wake)
        while not context.stopping:
            with transport.connect(config.ledger, tuple[int, m.Greeted | m.Declined | m.Drop]) as ledger:
                name = context.name if config.data else clients.address
                ledger.post([(0, m.JoinLedger(name, clients.address, store.epoch, store.spans()))])
                try:
                    _serve(store, clients, ledger, context)
                except PeerLost as error:
                    if not config.data or not (context.is_ready or context.restarts or ledger.established):
                        hint = "" if ledger.established else "; its --host must be one that every unit can reach"
                        raise SetupError(f"{context.name} has no ledger: {error.message}{hint}") from error


def _serve(store: DiskStore | MemoryStore, clients: Listener[Any], ledger: Connection[Any], context: Context) -> None:
    """Clients wait until the ledger has answered, so that the unit still holds just what it has told the ledger."""
    joined = False
    while not context.stopping and not (joined and store.damaged):
        context.beat()
        for peer, item in clients.receive(0) if joined else ():
            if not isinstance(item, Lost):
                clients.send(peer, [(item[0], _answer(store, item[1]))])
        for number, order in ledger.receive(0):
            if isinstance(order, m.Declined):
                raise SetupError(order.problem.message)
            if isinstance(order, m.Greeted):
                store.joined(order.epoch, order.first_block)
                joined = True
                context.ready(clients.address)
            else:
                store.drop_all(order)
                ledger.post([(number, m.Dropped())])
        if joined:
            store.tidy()
        wait([clients, ledger] if joined else [ledger], 0.01 if store.is_untidy else 0.5)


def _answer(store: DiskStore | MemoryStore, request: m.WritePieces | m.ReadSpans) -> m.QueueReply:
    try:
        if isinstance(request, m.ReadSpans):
            return m.SpanData([piece for span in request.spans for piece in store.read(*span)])
        if any(data.dtype != np.uint8 or data.ndim != 1 for _, _, data in request.pieces):
            raise InvalidRequest("a unit stores flat bytes only")
        store.write_all(request.pieces)
    except BatonError as error:
        return m.Declined(error.to_problem())
    return m.Confirmed()
