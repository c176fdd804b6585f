"""The step loop, as a worker's function. It never waits for a socket while there is work."""

import gc
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from baton.engine.config import EngineConfig
from baton.engine.control import Control
from baton.engine.engine import EngineCore
from baton.request.commands import Command, GetStatus
from baton.wire import Listener, Lost, Peer, create_transport, wait

_TICK_SECONDS = 0.05  # how often a busy loop looks at time limits and at sockets that expect nothing
_NAP_SECONDS = 0.25
_AUDIT_AFTER_SECONDS = 1.0  # of idleness, so that the audit delays no request of a steady client


class Starter(Protocol):
    """What the loop needs of whoever started it; see `baton.workers.Context`."""

    address: str
    host: str
    stopping: bool

    def ready(self, info: object) -> None: ...

    def beat(self) -> None: ...

    def on_stop(self, callback: Callable[[], object]) -> None: ...


def run_engine(config: EngineConfig, context: Starter, own_process: bool = False) -> None:
    config = replace(config, advertise_host=config.advertise_host or context.host)
    transport = create_transport(config.transport, key=config.cluster_key, encrypt=not config.trusted_network)
    with ExitStack() as stack:
        folder = Path(config.folder or stack.enter_context(tempfile.TemporaryDirectory(prefix="baton-")))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # under Ray, this may be another host
        # It listens only once it can serve, so a front end that connects after a restart need not wait on a command.
        engine = stack.enter_context(closing(EngineCore(config, folder, lambda: listener.wake())))
        listener: Listener[Command] = stack.enter_context(transport.listen(context.address, Command))
        context.on_stop(listener.wake)
        if own_process:
            gc.freeze()  # a full collection would stop the steps for 0.1 s to look at PyTorch's modules
        context.ready(engine.info)
        _loop(engine, listener, context)


def _loop(engine: EngineCore, listener: Listener[Command], context: Starter) -> None:
    control, replies = Control(engine), engine.jobs.replies

    def flush() -> None:
        for peer, items in replies.items():
            listener.send(peer, items)
        replies.clear()

    def show_progress() -> None:
        """A router takes an answer as proof that the engine is not frozen. All other commands wait for the step."""
        context.beat()
        for peer, command in listener.receive(0):
            if isinstance(command, GetStatus):
                control.obey(peer, command)
            else:
                unread.append((peer, command))
        flush()

    unread: list[tuple[Peer, Command | Lost]] = []
    engine.on_progress = show_progress
    busy, next_tick, audit_at = False, 0.0, None
    while not context.stopping:
        context.beat()
        if not busy:
            wait([listener, engine.sender.alarm], _NAP_SECONDS)
        for peer, command in [*unread, *listener.receive(0)]:
            if isinstance(command, Lost):
                control.forget(peer)
            else:
                control.obey(peer, command)
        unread.clear()
        now = time.monotonic()
        if thorough := not busy or now >= next_tick:
            next_tick = now + _TICK_SECONDS
        control.poll(thorough)
        flush()
        if busy := control.step():
            flush()
            audit_at = now + _AUDIT_AFTER_SECONDS
        elif audit_at is not None and now >= audit_at:
            audit_at = None
            engine.audit()
    control.drain()
    flush()
