"""What the dialects share: a call's front end, the report of what it took, and a reply as a row of blocks."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from baton.api.endpoint import Call, Spent
from baton.api.model_names import use_model
from baton.api.responses import Stream
from baton.frontend import CallStarted, Content, Frontend, Frontends, Reasoning, Run, ToolCall, Update, VectorRun
from baton.request.errors import BatonError, InvalidRequest

PING_SECONDS = 10.0  # coding agents give up on a stream after 300 s of silence, and proxies after 60


async def frontend_for(frontends: Frontends, call: Call, model: str | None) -> Frontend:
    """Its requests carry the key's name and cache group."""
    name = await use_model(frontends.router, call, model)
    return await frontends.get(name, call.client, call.cache_group)


def record(call: Call, run: Run | VectorRun) -> None:
    """For the log, metrics and the key's limits. Call it before the headers go out, and at the end."""
    call.spent = Spent(
        run.model,
        prompt_tokens=run.prompt_tokens,
        cached_tokens=run.cached_tokens,
        tokens=run.completion_tokens if isinstance(run, Run) else 0,
        queue_seconds=run.times.queue_seconds,
        prompt_seconds=run.times.prompt_seconds,
        reply_seconds=run.times.reply_seconds,
    )
    if run.engines:
        call.headers["x-baton-engine"] = ", ".join(run.engines)
        call.log["engine"] = ",".join(run.engines)
    if isinstance(run, Run) and (reasons := {choice.finish_reason for choice in run.choices if choice.finish_reason}):
        call.log["finish"] = ",".join(sorted(reasons))


def weights_of(versions: set[int]) -> dict[str, Any]:
    """The fields by which a reply names its weights."""
    mixed = {"weight_versions": sorted(versions)} if len(versions) > 1 else {}
    return {"weight_version": max(versions, default=None), **mixed}


def function_tool(name: Any, description: Any, parameters: Any, strict: Any) -> dict[str, Any]:
    """Templates print a tool as JSON, so the keys keep the order that chat requests usually have."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def json_object(arguments: str) -> Any:
    """A call's arguments as data. Those of a reply that was cut are empty."""
    try:
        return msgspec.json.decode(arguments)
    except (msgspec.DecodeError, RecursionError):
        return {}


def not_text(kind: str, where: str) -> InvalidRequest:
    reason = "this server takes text only, no images, audio or files"
    return InvalidRequest(f"`{where}` has the type {kind[:40]!r}, which is not supported: {reason}.", where)


@dataclass
class Block:
    """A stretch of a reply that is all reasoning, all text, or one call."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """Sends a run of one choice, whole or as events. Each hook gives the events of one moment in a stream."""

    def __init__(self, call: Call, run: Run) -> None:
        self.call, self.run, self.choice = call, run, run.choices[0]
        self.blocks: list[Block] = []

    @abstractmethod
    def began(self) -> bytes: ...

    @abstractmethod
    def ping(self) -> bytes: ...

    @abstractmethod
    def opened(self, block: Block) -> bytes: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def closed(self, block: Block) -> bytes: ...

    @abstractmethod
    def ended(self, whole: Any) -> bytes: ...

    @abstractmethod
    def failed(self, error: BatonError) -> bytes: ...

    @abstractmethod
    async def whole(self) -> Any:
        """The finished reply."""

    async def respond(self, stream: bool) -> Any:
        if stream:
            return Stream(self._events(), error_event=self.failed)
        try:
            async for updates in self.run:
                self._take(updates)
        finally:
            self._close()
        return await self.whole()

    async def _events(self) -> AsyncGenerator[bytes, None]:
        """The first write waits for the prompt, or for the first ping, so that a refusal has its own status."""
        written, begun = time.monotonic(), False
        try:
            async with contextlib.aclosing(_updates_or_pauses(self.run)) as arrivals:
                async for updates in arrivals:
                    data = b""
                    if not begun:
                        record(self.call, self.run)
                        data, begun = self.began(), True
                    data += self._take(updates)
                    if not updates or (not data and time.monotonic() - written > PING_SECONDS):
                        data += self.ping()
                    if data:
                        written = time.monotonic()
                        yield data
        finally:
            self._close()
        yield self.ended(await self.whole())

    def _take(self, updates: list[Update]) -> bytes:
        events = []
        for update in updates:
            for delta in update.deltas:
                if isinstance(delta, CallStarted):
                    events.append(self._open(Block("call", len(self.blocks), self.choice.tool_calls[delta.index])))
                    continue
                if isinstance(delta, Content | Reasoning):
                    block = Block("text" if isinstance(delta, Content) else "reasoning", len(self.blocks))
                    if not self.blocks or self.blocks[-1].kind != block.kind:
                        events.append(self._open(block))
                self.blocks[-1].pieces.append(delta.text)
                events.append(self.grew(self.blocks[-1], delta.text))
            if update.finish_reason:
                if not self.blocks:  # clients look for the text, even of an empty reply
                    events.append(self._open(Block("text", 0)))
                events.append(self.closed(self.blocks[-1]))
        return b"".join(events)

    def _open(self, block: Block) -> bytes:
        self.blocks.append(block)
        return (self.closed(self.blocks[-2]) if block.index else b"") + self.opened(block)

    def _close(self) -> None:
        self.run.close()
        record(self.call, self.run)


async def _updates_or_pauses(run: Run) -> AsyncGenerator[list[Update], None]:
    """An empty list stands for `PING_SECONDS` in which nothing came."""
    while True:
        coming = asyncio.ensure_future(anext(run, None))
        try:
            while not (await asyncio.wait([coming], timeout=PING_SECONDS))[0]:
                yield []
        finally:
            coming.cancel()
        if (updates := coming.result()) is None:
            return
        yield updates
