"""Users' own models and loops, served by `baton run` on the same transport as the engines."""

from baton.request.errors import InvalidRequest
from baton.service.loop import Loop
from baton.service.mailbox import Request
from baton.service.service import Service

__all__ = ["InvalidRequest", "Loop", "Request", "Service"]
