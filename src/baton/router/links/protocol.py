"""What a router and a remote server say to each other, besides the values of `baton.request`."""

import base64

import msgspec
from msgspec import Struct

from baton.request.commands import Lease
from baton.request.errors import InvalidRequest
from baton.request.events import Failed, Started, Tokens
from baton.request.generation import Request


class GenerateBody(Struct, frozen=True, omit_defaults=True):
    request: Request
    lease: str | None = None  # the name under which `prep_recv` reserved room


class Leaving(Struct, frozen=True, array_like=True, tag=True):
    """The server is shutting down. It goes on generating, and sends KV on demand, while the stream stays open."""


Line = Started | Tokens | Failed | Leaving  # of the reply to POST /engine/generate


class Reservation(Struct, frozen=True):
    kv_append_metadata: str
    prefix_matched_length: int


def lease_to_text(lease: Lease) -> str:
    return base64.urlsafe_b64encode(msgspec.msgpack.encode(lease)).decode()


def lease_from_text(text: str) -> Lease:
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(text), type=Lease)
    except (ValueError, msgspec.DecodeError):
        raise InvalidRequest("kv_addr_info is not the kv_append_metadata of a prep_recv", "kv_addr_info") from None
