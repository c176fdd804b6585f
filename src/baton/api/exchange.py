"""One request and its response over ASGI: read the body, run the handler while the client is there, send."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Send

from baton.api.body import decompress, too_large
from baton.api.endpoint import Call, Endpoint
from baton.api.responses import Stream, error_reply, error_response, json_response
from baton.api.settings import HttpSettings
from baton.request.errors import BatonError, InvalidRequest, Unavailable

CLIENT_LEFT = 499  # nginx's code; it appears in logs and metrics only
_LINGER_SECONDS = 5.0
_INLINE_BYTES = 256 << 10
# One thread: the loop gets a turn between the steps of a large body, and only one such body is taken apart at a time.
_BODIES = ThreadPoolExecutor(1, "bodies")
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # proxies must not hold chunks back

T = TypeVar("T")
log = logging.getLogger("baton.api")


class RequestTimeout(BatonError):
    code, status = "request_timeout", 408


class _ClientLeft(Exception):
    pass


class Exchange:
    """`status` is what became of the request: after a failure in mid-stream it is that failure's."""

    def __init__(self, call: Call, receive: Receive, send: Send, settings: HttpSettings) -> None:
        self.error_shape: Callable[[BatonError], Any] = error_reply  # the route's own, once that is known
        self.status = CLIENT_LEFT
        self._call = call
        self._receive = receive
        self._send = send
        self._settings = settings
        self._open_stream: Stream | None = None
        self._task = asyncio.current_task()
        self._watcher: asyncio.Task[None] | None = None
        self._client_left = False
        headers = call.http.headers
        self._body_is_due = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"

    async def run(self, endpoint: Endpoint, admitted: AbstractAsyncContextManager[None]) -> None:
        """`admitted` ends before the response does, so a client's next request finds this one counted."""
        try:
            async with admitted:
                reply = await self._answer(endpoint)
            if isinstance(reply, Stream):
                await self._send({"type": "http.response.body", "body": b""})
            else:
                await self._respond(reply if isinstance(reply, Response) else json_response(reply))
        except _ClientLeft:
            self.status = CLIENT_LEFT
        except asyncio.CancelledError:
            if self._client_left:
                self.status = CLIENT_LEFT
            else:  # the server's drain ran out of time
                await self.fail(Unavailable("The server stopped before the request was finished."))
        except BatonError as error:
            await self.fail(error)
        except Exception:
            log.exception("Request %s failed", self._call.id)
            await self.fail(BatonError(f"Internal error. The server's log has the cause, under {self._call.id}."))

    async def fail(self, error: BatonError) -> None:
        self._call.log["error"] = error.code
        if self._open_stream is None:
            await self._respond(error_response(error, self.error_shape))
        else:
            self.status = error.status
            await self._send({"type": "http.response.body", "body": self._open_stream.last_words(error)})

    async def _answer(self, endpoint: Endpoint) -> object:
        try:
            if endpoint.streams_body:
                self._call.pieces = self._pieces()
            else:
                self._call.raw = await self._read_body(self._settings.max_body_bytes)
                if endpoint.body is not Any and len(self._call.raw) > _INLINE_BYTES:
                    await _off_the_loop(_parse, self._call)
            reply = await endpoint.handler(self._call)
            if isinstance(reply, Stream):
                await self._stream(reply)
        finally:
            if self._watcher is not None:
                self._watcher.cancel()
        return reply

    async def _read_body(self, limit: int) -> bytes:
        headers = self._call.http.headers
        if int(headers.get("content-length", "0")) > limit:
            raise too_large(limit)
        body = bytearray()
        async for piece in self._pieces():
            body += piece
            if len(body) > limit:
                raise too_large(limit)
        if encoding := headers.get("content-encoding"):
            return await _off_the_loop(decompress, bytes(body), encoding, limit)
        return bytes(body)

    async def _pieces(self) -> AsyncIterator[bytes]:
        while self._body_is_due:
            try:
                async with asyncio.timeout(self._settings.stall_timeout):
                    message = await self._receive()
            except TimeoutError:
                waited = self._settings.stall_timeout
                raise RequestTimeout(f"The rest of the request body did not come within {waited:g} s.") from None
            if message["type"] == "http.disconnect":
                raise _ClientLeft
            self._body_is_due = message.get("more_body", False)
            yield message["body"]
        self._watcher = asyncio.create_task(self._cancel_when_client_leaves())

    async def _cancel_when_client_leaves(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        if self._task is not None:
            self._task.cancel()

    async def _stream(self, stream: Stream) -> None:
        send = self._send
        async with contextlib.aclosing(stream.chunks) as chunks:
            first = await anext(chunks, b"")
            headers = {"content-type": stream.media_type, **_STREAM_HEADERS, **stream.headers}
            await self._start(stream.status, _raw_headers(headers.items()))
            self._open_stream = stream
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def _respond(self, response: Response) -> None:
        if not self._body_is_due:
            await self._start(response.status_code, response.raw_headers)
            await self._send({"type": "http.response.body", "body": response.body})
            return
        # Closing on a client that is still sending resets the connection, and it never sees why.
        await self._start(response.status_code, [*response.raw_headers, (b"connection", b"close")])
        await self._send({"type": "http.response.body", "body": response.body, "more_body": True})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while (await self._receive()).get("more_body"):
                    pass
        await self._send({"type": "http.response.body", "body": b""})

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.status = status
        extra = _raw_headers([("x-request-id", self._call.id), *self._call.headers.items()])
        headers = [header for header in headers if header[0].decode() not in self._call.headers]
        await self._send({"type": "http.response.start", "status": status, "headers": headers + extra})


def _parse(call: Call) -> None:
    gc.disable()  # JSON has no cycles, and collections would take most of the time
    try:
        _ = call.json
        with contextlib.suppress(InvalidRequest):  # whether that is a fault is the handler's to say
            _ = call.body
    finally:
        gc.enable()


async def _off_the_loop(work: Callable[..., T], *arguments: object) -> T:
    return await asyncio.get_running_loop().run_in_executor(_BODIES, work, *arguments)


def _raw_headers(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    """Anything but printable ASCII is escaped, so no value can end its line."""
    return [(name.lower().encode(), value.encode("unicode_escape")) for name, value in headers]
