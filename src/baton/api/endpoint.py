"""A route as data: the app serves it, guards it, logs it and describes it in OpenAPI."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from starlette.requests import Request

from baton.api.body import convert, parse_json
from baton.api.catalog import Catalog
from baton.api.keys import ANYONE, ApiKey
from baton.api.responses import error_reply
from baton.request.errors import BatonError


@dataclass(frozen=True)
class Spent:
    """What a call took of a model."""

    model: str
    _: KW_ONLY
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt's
    tokens: int = 0  # generated
    queue_seconds: float = 0.0  # waiting for an engine, and in it
    prompt_seconds: float = 0.0  # from then to the first token, or to the vector
    reply_seconds: float = 0.0  # from the first token to the last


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
    number: int = field(default_factory=itertools.count().__next__)  # unlike `id`, no client chooses it
    key: ApiKey = ANYONE
    catalog: Catalog = field(default_factory=Catalog)
    spent: Spent | None = None  # read once, when the call has ended: for the log, metrics and the key's token limit
    _parsed: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def client(self) -> str:
        """The key's name, or "" if it has none."""
        return self.key.name

    @property
    def cache_group(self) -> str:
        """Only calls with the same group may share cached prefixes. It holds no colon."""
        return self.key.cache_group

    def may_use(self, model: str) -> bool:
        """`model` is a served name, not an alias."""
        return self.key.models is None or model in self.key.models

    # Not `cached_property`: in Python 3.11 it has one lock for all calls, so a parse in a thread stops the loop.
    @property
    def json(self) -> Any:
        """The body as plain data. Raises `InvalidRequest`, or `TooLarge`."""
        if "json" not in self._parsed:
            self._parsed["json"] = parse_json(self.raw, self.http.headers.get("content-type", ""), bounded=True)
        return self._parsed["json"]

    @property
    def body(self) -> Any:
        """The body as the endpoint's `body` type. Raises as `json` does."""
        if "body" not in self._parsed:
            self._parsed["body"] = convert(self.json, self.body_type, strings=self.raw.count(b'"') // 2)
        return self._parsed["body"]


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
    error_shape: Callable[[BatonError], Any] = error_reply  # the JSON of a refusal, the key's included
