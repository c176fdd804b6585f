"""What a handler can return, and OpenAI's error shape."""

from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from starlette.responses import Response

from baton.request.errors import BatonError

EVENT_STREAM = "text/event-stream"
RETRY_AFTER_SECONDS = 1

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_encode = msgspec.json.Encoder().encode


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(msgspec.Struct):
    error: ErrorDetail


@dataclass(frozen=True)
class Stream:
    """A streamed response. Nothing is sent before the first chunk, so an error until then has its own status.

    A later error becomes a last event, or a last line of JSON, in the error shape.
    """

    chunks: AsyncGenerator[bytes, None]
    media_type: str = f"{EVENT_STREAM}; charset=utf-8"  # without the charset, `requests` reads it as Latin-1
    headers: Mapping[str, str] = field(default_factory=dict)
    status: int = 200
    error_event: Callable[[BatonError], bytes] | None = None  # for a dialect that has its own

    def last_words(self, error: BatonError) -> bytes:
        if self.error_event:
            return self.error_event(error)
        reply = error_reply(error)
        return server_sent_event(reply) if self.media_type.startswith(EVENT_STREAM) else _encode(reply) + b"\n"


def server_sent_event(value: Any) -> bytes:
    return b"data: %b\n\n" % one_line_json(value)


def named_event(name: str, value: Any) -> bytes:
    return b"event: %b\n%b" % (name.encode(), server_sent_event(value))


def one_line_json(value: Any) -> bytes:
    data = _encode(value)
    if not data.isascii():  # clients that use `str.splitlines` would also split at these three
        data = data.replace(b"\xe2\x80\xa8", b"\\u2028").replace(b"\xe2\x80\xa9", b"\\u2029")
        data = data.replace(b"\xc2\x85", b"\\u0085")
    return data


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(value), status, headers, "application/json")


def error_reply(error: BatonError) -> ErrorReply:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return ErrorReply(ErrorDetail(error.message, kind, error.param, error.code))


def error_response(error: BatonError, shape: Callable[[BatonError], Any] = error_reply) -> Response:
    headers = {}
    if error.status in (429, 503):
        headers["retry-after"] = str(RETRY_AFTER_SECONDS)
    elif error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return json_response(shape(error), error.status, headers)
