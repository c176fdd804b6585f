"""Run an app with uvicorn, on sockets that the caller has bound."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from baton.api.connection import KEEP_ALIVE_SECONDS, ConnectionGuard
from baton.api.memory import return_memory
from baton.api.settings import HttpSettings

_UNSENT_BYTES = 64 << 10  # left alone, the kernel takes megabytes before a stalled reader shows


async def serve(
    app: ASGIApp,
    sockets: Sequence[socket.socket],
    settings: HttpSettings,
    stop: asyncio.Event,
    on_ready: Callable[[], object] | None = None,
) -> None:
    """Serve until `stop` is set, then let running requests finish. Signals are the caller's to handle."""
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        for listener in sockets:
            with contextlib.suppress(OSError):
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)

    class Server(uvicorn.Server):
        @contextlib.contextmanager
        def capture_signals(self) -> Iterator[None]:
            yield

        async def main_loop(self) -> None:  # uvicorn's own wakes ten times a second
            if on_ready:
                on_ready()
            await stop.wait()

    configure = partial(
        uvicorn.Config,
        app,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.drain_timeout,  # type: ignore[arg-type]
    )
    (unguarded := configure(http="httptools")).load()

    class Guarded(ConnectionGuard):
        def __init__(self, **arguments: Any) -> None:
            super().__init__(unguarded.http_protocol_class(**arguments), settings.stall_timeout)

    server = Server(configure(http=Guarded))
    tidying = asyncio.create_task(return_memory())
    try:
        await server.serve(list(sockets))
    finally:
        tidying.cancel()
    if cancelled := server.server_state.tasks:  # by the drain's time-out; each still tells its client so
        await asyncio.wait(cancelled, timeout=1)
