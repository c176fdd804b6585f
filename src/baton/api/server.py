"""Run an app with uvicorn, on sockets that the caller has bound."""

import asyncio
import contextlib
import re
import socket
from collections.abc import Callable, Iterator, Sequence

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from baton.api.settings import HttpSettings

MAX_HEAD_BYTES = 64 << 10

_KEEP_ALIVE_SECONDS = 75  # longer than clients' pools keep a connection, so that they are the ones to close it
_UNSENT_BYTES = 64 << 10  # left alone, the kernel takes megabytes before a stalled reader shows
_UPGRADE_TO_HTTP2 = re.compile(rb"\r\nupgrade: *h2c(?=\r\n|$)", re.IGNORECASE)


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

    class Protocol(_Protocol):
        stall_timeout = settings.stall_timeout

    class Server(uvicorn.Server):
        @contextlib.contextmanager
        def capture_signals(self) -> Iterator[None]:
            yield

        async def main_loop(self) -> None:  # uvicorn's own wakes ten times a second
            if on_ready:
                on_ready()
            await stop.wait()

    config = uvicorn.Config(
        app,
        http=Protocol,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.drain_timeout,  # type: ignore[arg-type]
    )
    server = Server(config)
    await server.serve(list(sockets))
    if cancelled := server.server_state.tasks:  # by the drain's time-out; each still tells its client so
        await asyncio.wait(cancelled, timeout=1)


class _Protocol(HttpToolsProtocol):
    """Drops a client that stalls where ASGI cannot see it: in a request's head, or in reading the response."""

    stall_timeout: float
    _stall_timer: asyncio.TimerHandle | None = None
    _head_timer: asyncio.TimerHandle | None = None
    _head_bytes: int | None = 0  # received of the next request's head; None within a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head(_KEEP_ALIVE_SECONDS)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            # Java's HttpClient offers HTTP/2 by default, and httptools drops the body of such a request.
            head, blank, body = data.partition(b"\r\n\r\n")
            data = _UPGRADE_TO_HTTP2.sub(b"", head) + blank + body
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are larger than the limit of {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_head(self.stall_timeout)

    def on_headers_complete(self) -> None:
        _cancel(self._head_timer)
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        _cancel(self._stall_timer)
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._stall_timer)
        _cancel(self._head_timer)
        super().connection_lost(exc)

    def _expect_head(self, seconds: float) -> None:
        _cancel(self._head_timer)
        self._head_timer = self.loop.call_later(seconds, self.transport.close)

    def _watch(self, unsent: int) -> None:
        self._stall_timer = self.loop.call_later(self.stall_timeout, self._check_progress, unsent)

    def _check_progress(self, unsent_before: int) -> None:
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._watch(unsent)
        else:
            self.transport.abort()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
