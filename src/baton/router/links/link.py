"""The way to one engine. A link only carries messages: it raises every refusal, and `EngineLost` if it breaks."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable

from baton.request.commands import (
    DiscardWeights,
    Drain,
    EngineInfo,
    EngineStatus,
    Lease,
    Pause,
    Resume,
    StageWeights,
    UpdateWeights,
    UploadWeights,
)
from baton.request.events import Event
from baton.request.generation import Request

# A link gives these their ids.
Control = Drain | Pause | Resume | UploadWeights | StageWeights | UpdateWeights | DiscardWeights


class Link(ABC):
    restarts = False  # whether this command brings a lost engine back, so that requests should wait for it
    moves_kv = True
    on_lost: Callable[[str], None]  # for a link that learns by itself that its engine is gone
    on_leaving: Callable[[], bool]  # its server is shutting down; answers whether requests have anywhere to go

    @abstractmethod
    async def info(self) -> EngineInfo: ...

    @abstractmethod
    async def status(self) -> EngineStatus: ...

    @abstractmethod
    def generate(self, request: Request, lease: str | None) -> AsyncGenerator[Event, None]:
        """Closing the generator cancels the request."""

    @abstractmethod
    async def prep_recv(self, name: str, tokens: list[int]) -> Lease: ...

    @abstractmethod
    async def remote_send(self, tokens: list[int], begin: int, lease: Lease) -> None: ...

    @abstractmethod
    async def release(self, name: str) -> None: ...

    @abstractmethod
    async def control(self, command: Control) -> None: ...

    @abstractmethod
    def let_go(self, request_id: str) -> None:
        """A request that ended with `Draining` needs nothing more of the engine, which may now exit."""

    @abstractmethod
    async def close(self) -> None: ...
