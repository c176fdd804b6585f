"""How commands and events are wrapped for HTTP. Fields are only ever added, so that a fleet can upgrade in turns."""

import hashlib
from typing import Annotated

from msgspec import Meta, Raw, Struct

from baton.request.commands import Done, Reply
from baton.request.errors import Conflict, EngineLost
from baton.request.events import Failed, Started, Tokens
from baton.request.generation import Request
from baton.request.revisions import Revision


class GenerateBody(Struct, frozen=True, omit_defaults=True):
    request: Request
    lease: str | None = None  # the name under which `prep_recv` reserved room
    needs: Annotated[dict[str, Revision], Meta(max_length=2)] = {}  # a server that has only older ones refuses
    shares: Annotated[list[str], Meta(max_length=4)] = []  # the `share_key` of each `Share` that completes the request
    attached: Annotated[list[Raw], Meta(max_length=4)] = []  # those shares themselves, after `ShareLost`


class Leaving(Struct, frozen=True, array_like=True, tag=True):
    """The server is shutting down. It goes on generating, and sends KV on demand, while the stream stays open."""


Line = Started | Tokens | Failed | Leaving  # of the reply to POST /engine/generate


class CommandReply(Struct, frozen=True):
    reply: Reply = Done("")


class Offer(Struct, frozen=True):
    """A model that a server has, or would load."""

    name: str
    aliases: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()


class NotLoaded(EngineLost):
    """The server loads this model on first use. Asking for its info does that."""

    code = "not_loaded"


class ShareLost(Conflict):
    """This API worker does not have a share: another one got it, or it has expired."""

    code = "share_lost"


def share_key(encoded: bytes | Raw) -> str:
    """A hash that no client can forge, since all clients' shares lie in one table."""
    return hashlib.sha256(encoded).hexdigest()
