"""A request's large parts travel, and are kept, once for all the choices that have them."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from baton.request.commands import Share
from baton.request.generation import Request

_LARGE = 512  # entries or characters; below that a copy costs less than the bookkeeping


def large_parts(request: Request) -> Iterator[tuple[str, Any]]:
    """Each with its field in `Share`."""
    lists = ("prompt", request.prompt), ("stop_token_ids", request.stop_token_ids)
    for name, value in (*lists, ("logit_bias", request.sampling.logit_bias)):
        if len(value) >= _LARGE:
            yield name, value
    if request.guide and (request.guide.parts or len(request.guide.text) >= _LARGE):
        yield "guide", request.guide


def without(request: Request, fields: Iterable[str]) -> Request:
    for name in fields:
        request = _with(request, name, {} if name == "logit_bias" else None if name == "guide" else [])
    return request


def with_shares(request: Request, shares: Iterable[Share]) -> Request:
    """The result holds the shares' own objects."""
    for share in shares:
        for name in ("prompt", "stop_token_ids", "logit_bias", "guide"):
            if (value := getattr(share, name)) is not None:
                request = _with(request, name, value)
    return request


def _with(request: Request, name: str, value: Any) -> Request:
    if name == "logit_bias":
        return replace(request, sampling=replace(request.sampling, logit_bias=value))
    return replace(request, **{name: value})
