"""A storage unit's process. Clients write and read; the ledger says what to drop."""

import math
import time
from dataclasses import dataclass

import numpy as np

from baton.request.errors import BatonError, InvalidRequest, SetupError
from baton.rollouts.heap import KEEP_SECONDS, return_free_memory
from baton.rollouts.messages import (
    Confirmed,
    Declined,
    Drop,
    Dropped,
    Greeted,
    Join,
    QueueReply,
    ReadSpans,
    SpanData,
    WritePieces,
)
from baton.rollouts.store import MemoryStore
from baton.wire import Lost, PeerLost, create_transport, wait
from baton.workers import Context


@dataclass(frozen=True)
class UnitConfig:
    ledger: str
    host: str | None  # None: the address at which Ray knows this machine
    key: str | None
    encrypt: bool


def run_unit(config: UnitConfig, context: Context) -> None:
    """Ends if it loses the ledger, which has then written off all that the unit holds."""
    transport, store = create_transport(key=config.key, encrypt=config.encrypt), MemoryStore()
    with (
        transport.listen(f"tcp://{config.host or context.host}:0", tuple[int, WritePieces | ReadSpans]) as clients,
        transport.connect(config.ledger, tuple[int, Greeted | Drop]) as ledger,
    ):
        context.on_stop(clients.wake)
        ledger.post([(0, Join(clients.address))])
        return_at = math.inf
        while not context.stopping:
            context.beat()
            for peer, item in clients.receive(0):
                if not isinstance(item, Lost):
                    clients.send(peer, [(item[0], _answer(store, item[1]))])
            try:
                orders = ledger.receive(0)
            except PeerLost as error:
                hint = "" if ledger.established else "; its --host must be one that every unit can reach"
                raise SetupError(f"{context.name} has no ledger: {error.message}{hint}") from error
            for number, order in orders:
                if isinstance(order, Greeted):
                    context.ready(clients.address)
                else:
                    _drop(store, order)
                    ledger.post([(number, Dropped())])
                    return_at = time.monotonic() + KEEP_SECONDS
            if time.monotonic() > return_at:
                return_free_memory()
                return_at = math.inf
            wait([clients, ledger], 0.5)


def _drop(store: MemoryStore, drop: Drop) -> None:
    for block in drop.abandoned:
        store.abandon(block)
    for span in drop.spans:
        store.drop(*span)


def _answer(store: MemoryStore, request: WritePieces | ReadSpans) -> QueueReply:
    try:
        if isinstance(request, ReadSpans):
            return SpanData([piece for span in request.spans for piece in store.read(*span)])
        for block, begin, data in request.pieces:
            if data.dtype != np.uint8 or data.ndim != 1:
                raise InvalidRequest("a unit stores flat bytes only")
            store.write(block, begin, data)
    except BatonError as error:
        return Declined(error.to_problem())
    return Confirmed()
