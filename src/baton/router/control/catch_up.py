"""Brings an engine that is behind up to date, from another engine or from the folder that the update came from."""

import asyncio
import time

from baton.request.commands import (
    LoadAdapter,
    Piece,
    ReadCopy,
    StageWeights,
    UnloadAdapter,
    UpdateWeights,
    UploadWeights,
)
from baton.request.errors import BatonError, EngineLost
from baton.request.revisions import WEIGHTS, Revision, UpdateLost
from baton.router.control.commands import refresh
from baton.router.control.updates import commit, new_update
from baton.router.members.engine import Engine
from baton.router.members.fleet import Fleet
from baton.router.members.member import log
from baton.router.metrics import CATCH_UPS

GRACE_SECONDS = 0.3  # an update that another router is making reaches its engines at slightly different times
RETRY_SECONDS = 30.0  # after a source has failed, since each try may load a whole model


class CatchUp:
    """One engine's, until it lacks nothing or is out of reach."""

    def __init__(self, fleet: Fleet, engine: Engine) -> None:
        self._fleet, self._engine = fleet, engine
        self._failures: dict[tuple[Revision, str], tuple[float, str]] = {}  # by source: when to try again, and why

    async def run(self) -> None:
        fleet, engine = self._fleet, self._engine
        while engine.lacking() and fleet.members.get(engine.name) is engine:
            await asyncio.sleep(GRACE_SECONDS)
            async with fleet.plan.turn(engine.model):
                await refresh([engine])
                for item, wanted in engine.lacking().items():
                    await self._bring(item, wanted)

    async def _bring(self, item: str, wanted: Revision) -> None:
        engine = self._engine
        if not engine.link.takes_commands:
            return engine.explain(item, "this router cannot send it without BATON_CLUSTER_KEY", stuck=True)
        peers = [peer for peer in self._fleet.serving(engine.model) if peer.has_copy(item, wanted)]
        sources: dict[str, Engine | None] = {peer.name: peer for peer in sorted(peers, key=lambda peer: peer.load)}
        if wanted.path or not wanted.content:
            sources[wanted.path or "the router"] = None
        causes = []
        for name, peer in sources.items():
            retry_at, cause = self._failures.get((wanted, name), (0.0, ""))
            if time.monotonic() >= retry_at:
                engine.explain(item, f"it is catching up from {name}", stuck=False)
                try:
                    await self._load(item, wanted, peer)
                except (EngineLost, UpdateLost):  # the next round sees who is left
                    return CATCH_UPS.labels("interrupted").inc()
                except BatonError as error:
                    CATCH_UPS.labels("failed").inc()
                    self._failures[wanted, name] = time.monotonic() + RETRY_SECONDS, (cause := error.message)
                else:
                    log.info("%s has caught up from %s", engine.name, name)
                    return CATCH_UPS.labels("done").inc()
            causes.append(f"; catching up from {name} failed: {cause}")
        return engine.explain(item, f"no copy is within reach, so send it again{''.join(causes)}", stuck=True)

    async def _load(self, item: str, wanted: Revision, peer: Engine | None) -> None:
        fleet, engine = self._fleet, self._engine
        if not wanted.content:
            await commit(fleet, [engine], UnloadAdapter("", item, wanted.stamp))
            return
        async with new_update(fleet, [engine]) as update:
            if peer:
                await self._copy(item, wanted, peer, update)
            if item == WEIGHTS:
                await engine.ask(StageWeights("", None if peer else wanted.path, update, content=wanted.content))
                await commit(
                    fleet, [engine], UpdateWeights("", wanted.version or 0, True, update, wanted.stamp, wanted.path)
                )
            else:
                await commit(
                    fleet,
                    [engine],
                    LoadAdapter("", item, wanted.path, update, wanted.stamp, wanted.version, wanted.content),
                )

    async def _copy(self, item: str, wanted: Revision, peer: Engine, update: str) -> None:
        async def read(file: str = "", offset: int = 0) -> Piece:
            piece = await peer.ask(ReadCopy("", item, wanted.content, file, offset))
            assert isinstance(piece, Piece)
            return piece

        for file, size in (await read()).sizes.items():
            offset = 0
            while offset < size:
                if not (data := (await read(file, offset)).data):
                    raise BatonError(f"its copy of {file} is cut short")
                await self._engine.ask(UploadWeights("", offset, data, update, file))
                offset += len(data)
