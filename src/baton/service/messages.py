"""What API workers and a service's workers say to each other. Bodies and outputs are already bytes."""

from typing import Literal

from baton.request.commands import Cancel, Message
from baton.request.events import Failed

Part = Literal["whole", "more", "last"]  # a whole reply, or lines of a stream


class Submit(Message, frozen=True):
    id: str
    label: str  # the request's id in HTTP headers and logs
    body: bytes
    content_type: str


class Read(Message, frozen=True):
    """The client has taken `size` more bytes of its stream."""

    id: str
    size: int


class Output(Message, frozen=True):
    id: str
    data: bytes
    part: Part


class Closing(Message, frozen=True):
    """The worker wants to exit: send nothing new, and hang up when the rest is done."""


ToWorker = Submit | Read | Cancel
FromWorker = Output | Failed | Closing
