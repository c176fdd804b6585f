"""Guards one client's connection where ASGI cannot see it: in a request's head, and in reading the response."""

import asyncio
import contextlib
import logging
import re
import resource
import time
from http import HTTPStatus
from typing import ClassVar, cast

import httptools

from baton.api.responses import error_response
from baton.request.errors import BatonError, InvalidRequest, Unavailable

MAX_HEAD_BYTES = 64 << 10
KEEP_ALIVE_SECONDS = 75  # longer than clients' pools keep a connection, so that they are the ones to close it

_LINGER_SECONDS = 1.0
_WARN_EVERY_SECONDS = 10.0
_UPGRADE_TO_HTTP2 = re.compile(rb"\r\nupgrade: *h2c(?=\r\n|$)", re.IGNORECASE)

log = logging.getLogger("baton.api")


class ConnectionGuard(asyncio.Protocol):
    """Stands between a transport and the HTTP protocol that serves it, and knows of both only what asyncio defines.

    A parser of its own tells it where each head begins and ends.
    """

    _warned_at: ClassVar[float] = -_WARN_EVERY_SECONDS

    def __init__(self, http: asyncio.Protocol, stall_timeout: float) -> None:
        self._http: asyncio.Protocol | None = http  # None once the connection is refused
        self._stall_timeout = stall_timeout
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._stall_timer: asyncio.TimerHandle | None = None
        self._head_timer: asyncio.TimerHandle | None = None
        self._head_bytes: int | None = 0  # received of the next request's head; None within a body

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # A new socket gets the lowest free descriptor, so its number tells how few are left. Some are kept for engines
        # and files, and half of those let a refusal be read: closing on a client that is still sending resets it.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        left, kept = limit - transport.get_extra_info("socket").fileno(), max(32, limit // 16)
        if limit != resource.RLIM_INFINITY and left < kept:
            self._http = None
            self._refuse(self._too_many(limit))
            self._expect_head(_LINGER_SECONDS if left > kept // 2 else 0)
        elif self._http:
            self._http.connection_made(transport)
            self._expect_head(KEEP_ALIVE_SECONDS)

    def data_received(self, data: bytes) -> None:
        if not (self._http and self._parser):
            return
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            # Java's HttpClient offers HTTP/2 by default, and httptools drops the body of such a request.
            head, blank, body = data.partition(b"\r\n\r\n")
            data = _UPGRADE_TO_HTTP2.sub(b"", head) + blank + body
        with contextlib.suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):  # `_http` answers these
            self._parser.feed_data(data)
        self._http.data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self._transport.is_closing():
            self._refuse(InvalidRequest(f"The request's headers are larger than the limit of {MAX_HEAD_BYTES} bytes."))
            self._transport.close()

    def eof_received(self) -> bool | None:
        return self._http.eof_received() if self._http else None

    def pause_writing(self) -> None:
        if self._http:
            self._http.pause_writing()
            self._watch(self._transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        _cancel(self._stall_timer)
        if self._http:
            self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._stall_timer)
        _cancel(self._head_timer)
        self._parser = None  # which refers back to this
        if self._http:
            self._http.connection_lost(exc)

    # The parser calls these three.

    def on_message_begin(self) -> None:
        self._expect_head(self._stall_timeout)

    def on_headers_complete(self) -> None:
        _cancel(self._head_timer)
        self._head_bytes = None

    def on_message_complete(self) -> None:
        self._head_bytes = 0

    def _too_many(self, limit: int) -> Unavailable:
        problem = f"The server has too many connections for its limit of {limit} open files."
        if (now := time.monotonic()) - ConnectionGuard._warned_at >= _WARN_EVERY_SECONDS:
            ConnectionGuard._warned_at = now
            log.warning("%s New ones get a 503. Raise the hard limit (`ulimit -n`), or --api-workers.", problem)
        return Unavailable(problem)

    def _refuse(self, error: BatonError) -> None:
        response = error_response(error)
        headers = b"".join(b"%b: %b\r\n" % header for header in response.raw_headers)
        status = f"{error.status} {HTTPStatus(error.status).phrase}".encode()
        self._transport.write(b"HTTP/1.1 %b\r\n%bconnection: close\r\n\r\n%b" % (status, headers, bytes(response.body)))

    def _expect_head(self, seconds: float) -> None:
        _cancel(self._head_timer)
        self._head_timer = self._loop.call_later(seconds, self._transport.close)

    def _watch(self, unsent: int) -> None:
        self._stall_timer = self._loop.call_later(self._stall_timeout, self._check_progress, unsent)

    def _check_progress(self, unsent_before: int) -> None:
        if (unsent := self._transport.get_write_buffer_size()) < unsent_before:
            self._watch(unsent)
        else:
            self._transport.abort()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
