"""The lines of a batch's two files."""

import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from baton.api.body import convert, parse_json
from baton.api.settings import HttpSettings
from baton.request.errors import InvalidRequest, SetupError

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/rerank")
MAX_LINE = HttpSettings().max_body_bytes  # characters
ID_PREFIX = "batch_req_v1_"  # then a digest of the request, by which a later run knows that it has not changed

CustomId = str | int | None


class RequestLine(Struct):
    custom_id: str | int
    url: str
    body: dict[str, Any]
    method: str = "POST"


class RowResponse(Struct):
    status_code: int
    request_id: str = ""
    body: Any = None


class RowError(Struct):
    code: str
    message: str


class ReplyLine(Struct):
    id: str
    custom_id: CustomId
    response: RowResponse | None
    error: RowError | None = None


class Row(NamedTuple):
    """A request that can be sent, or else a `fault`."""

    line: int
    id: str
    custom_id: CustomId
    route: str = ""
    body: bytes = b""
    fault: str = ""

    @classmethod
    def faulty(cls, line: int, custom_id: CustomId, fault: str) -> "Row":
        return cls(line, _row_id([line, custom_id, fault]), custom_id, fault=f"Line {line}: {fault}")


def read_rows(path: Path) -> Iterator[Row]:
    """Blank lines are passed over. Raises `SetupError` if the file as a whole is no batch."""
    try:
        with path.open("rb") as raw:
            text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors="surrogateescape")
            is_first = True
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    while line and not line.endswith("\n"):
                        line = text.readline(MAX_LINE)
                    yield Row.faulty(number, None, f"it is longer than the limit of {MAX_LINE} characters.")
                elif line := line.strip():
                    if is_first and (line in ("[", "{") or line.startswith('[{"custom_id"')):
                        advice = "put each request on one line, with no list around them, as `jq -c` does"
                        raise SetupError(f"{path} is not JSON Lines: {advice}")
                    is_first = False
                    yield _row(number, line)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _row(number: int, line: str) -> Row:
    custom_id = None
    try:
        value = parse_json(line.encode(errors="surrogateescape"))
        if isinstance(value, dict) and type(value.get("custom_id")) in (str, int):
            custom_id = value["custom_id"]
        request: RequestLine = convert(value, RequestLine)
        route = _route(request)
    except InvalidRequest as error:
        return Row.faulty(number, custom_id, error.message.replace("The request body", "the line"))
    body = {name: value for name, value in request.body.items() if name not in ("stream", "stream_options")}
    if route == "/v1/responses":
        body.setdefault("store", False)  # or a large job would push other clients' responses out
    row_id = _row_id([request.custom_id, route, request.body])
    return Row(number, row_id, request.custom_id, route, msgspec.json.encode(body))


def _route(request: RequestLine) -> str:
    if request.method.strip().upper() != "POST":
        raise InvalidRequest(f"`method` must be POST, not {request.method[:40]!r}.")
    try:
        path = urlsplit(request.url.strip().lower()).path
    except ValueError:
        path = ""
    if (route := f"/v1/{path.strip('/').removeprefix('v1/')}") not in ROUTES:
        raise InvalidRequest(f"`url` must be one of {', '.join(ROUTES)}, not {request.url[:100]!r}.")
    return route


def _row_id(content: Any) -> str:
    return ID_PREFIX + hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()[:32]
