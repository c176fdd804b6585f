"""The way to one engine. A link only carries commands: it raises every refusal, and `EngineLost` if it breaks."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping

from baton.request.commands import Question, Reply
from baton.request.events import Event
from baton.request.generation import Request
from baton.request.revisions import Revision


class Link(ABC):
    restarts = False  # whether this command brings a lost engine back
    takes_commands = True  # False without a cluster key: then it only generates, and tells its info and status
    model = ""  # the one that it is for, if that is known before the engine has answered
    on_lost: Callable[[str], None]  # for a link that learns by itself that its engine is gone
    on_leaving: Callable[[], bool]  # its server is shutting down; answers whether requests have anywhere to go

    @abstractmethod
    async def call(self, command: Question) -> Reply:
        """The link gives the command its id."""

    @abstractmethod
    def generate(
        self, request: Request, lease: str | None, needs: Mapping[str, Revision]
    ) -> AsyncGenerator[Event, None]:
        """Closing the generator cancels the request. It must not run on anything older than `needs`."""

    @abstractmethod
    def let_go(self, request_id: str) -> None:
        """A request that ended with `Draining` needs nothing more of the engine, which may now exit."""

    @abstractmethod
    async def close(self) -> None:
        """For good. Work that still holds the engine, such as an update under way, gets `EngineLost` from then on."""
