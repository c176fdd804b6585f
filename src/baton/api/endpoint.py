"""A route as data: the app serves it, guards it, logs it and describes it in OpenAPI."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal

from starlette.requests import Request

from baton.api.body import convert, parse_json


@dataclass
class Call:
    """One HTTP request."""

    id: str
    http: Request  # for headers, `path_params` and `query_params`; its body is in `raw`
    raw: bytes = b""
    pieces: AsyncIterator[bytes] = field(init=False)  # in place of `raw`, where the endpoint `streams_body`
    body_type: Any = Any
    headers: dict[str, str] = field(default_factory=dict)  # added to the response, also to an error
    log: dict[str, str | int | float] = field(default_factory=dict)  # added to the log line; never users' text

    @cached_property
    def json(self) -> Any:
        """The body as plain data. Raises `InvalidRequest`."""
        return parse_json(self.raw, self.http.headers.get("content-type", ""))

    @cached_property
    def body(self) -> Any:
        """The body as the endpoint's `body` type. Raises `InvalidRequest`."""
        return convert(self.json, self.body_type)


@dataclass(frozen=True)
class Endpoint:
    """`handler` returns a Starlette `Response`, a `Stream`, or any value to be sent as JSON.

    It may raise a `BatonError`. It is cancelled, and its stream closed, when the client leaves or stalls.
    """

    method: Literal["GET", "POST", "PUT", "DELETE"]
    path: str  # in Starlette's syntax: "/v1/models/{name:path}"
    handler: Callable[[Call], Awaitable[Any]]
    _: KW_ONLY
    summary: str
    body: Any = Any  # a type that msgspec can convert to
    reply: Any = Any  # for OpenAPI only, as are the next two
    event: Any = None  # the type of one server-sent event, if the route can stream
    media_type: str = "application/json"
    access: Literal["public", "api", "cluster"] = "api"
    streams_body: bool = False  # the handler reads `call.pieces`, and no size limit applies
    quiet: bool = False  # polled by machines, so logged only at debug level
