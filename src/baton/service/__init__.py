"""Users' own models and loops, served by `baton run` on the same transport as the engines."""

from baton.request.errors import InvalidRequest
from baton.service.loop import Loop
from baton.service.mailbox import ServiceRequest
from baton.service.service import Service

Request = ServiceRequest  # its name for users

__all__ = ["InvalidRequest", "Loop", "Request", "Service"]
