"""New weights and adapters for a fleet.

An update has happened once one engine has taken it, because that engine's revision is then the fleet's newest. Any
other that has missed it serves nothing older, and catches up. So all serving engines change, or none.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Sequence

from baton.request.commands import (
    Described,
    DiscardWeights,
    EngineInfo,
    ListTensors,
    LoadAdapter,
    Question,
    StageWeights,
    TensorList,
    UnloadAdapter,
    UpdateWeights,
    UploadWeights,
)
from baton.request.errors import BatonError, Unavailable
from baton.request.revisions import WEIGHTS, stamp_after
from baton.router.control.commands import refresh, to_survivors
from baton.router.members.engine import Engine
from baton.router.members.fleet import Fleet

PIECE_BYTES = 1 << 20

Source = str | AsyncIterator[bytes]  # a path on the engines' hosts, or the bytes of a safetensors file


async def update_weights(
    fleet: Fleet, model: str, source: Source, version: int | None, finish_running: bool
) -> EngineInfo:
    """No engine switches before all have loaded the weights, and none if one refuses them."""
    with fleet.plan.alone(f"weight update of {model}"):
        async with fleet.plan.turn(model):
            engines, current = await _reachable(fleet, model), fleet.plan.current.revision(model, WEIGHTS)
            if version is None:
                known = [current.version or 0] if current else [e.status.weight_version for e in engines if e.status]
                version = 1 + max(known, default=0)
            async with new_update(fleet, engines) as update:
                stage = StageWeights("", _path(source) or None, update, onto=current.content if current else "")
                staged = await to_survivors(await _upload(engines, source, update), stage)
            switch = UpdateWeights("", version, finish_running, update, _stamp(fleet, model, WEIGHTS), _path(source))
            return (await commit(fleet, list(staged), switch)).info


async def load_adapter(
    fleet: Fleet, model: str, name: str, source: Source, version: int | None = None, versioned: bool = False
) -> tuple[EngineInfo, int | None]:
    """With its version. If it is `versioned` and none is given, that is one more than its last."""
    async with fleet.plan.turn(model):
        engines, current = await _reachable(fleet, model), fleet.plan.current.revision(model, name)
        if versioned and version is None:
            version = 1 + (current.version or 0 if current else 0)
        async with new_update(fleet, engines) as update:
            engines = await _upload(engines, source, update)
            load = LoadAdapter("", name, _path(source), update, _stamp(fleet, model, name), version)
            return (await commit(fleet, engines, load)).info, version


async def unload_adapter(fleet: Fleet, model: str, name: str) -> None:
    async with fleet.plan.turn(model):
        await commit(fleet, await _reachable(fleet, model), UnloadAdapter("", name, _stamp(fleet, model, name)))


async def list_tensors(fleet: Fleet, model: str) -> tuple[Engine, TensorList]:
    """From an engine that has the current weights, if any has."""
    engine = min(await _reachable(fleet, model), key=lambda engine: WEIGHTS in engine.lacking())
    reply = await engine.ask(ListTensors(""))
    assert isinstance(reply, TensorList)
    return engine, reply


async def commit(fleet: Fleet, engines: Sequence[Engine], command: Question) -> Described:
    """The last step of an update. It goes on if its client leaves, and the plan has its revision when it returns."""

    async def run() -> Described | BatonError:
        try:
            replies = await to_survivors(engines, command, one_is_enough=True)
        except BatonError as error:
            return error
        described = [reply for reply in replies.values() if isinstance(reply, Described)]
        if not described:
            return BatonError("the engines are of an earlier release, which may have taken the update: upgrade them")
        for reply in described:
            fleet.learn(reply.info.model, reply.info.revisions)
        await refresh(engines)
        return described[0]

    if isinstance(result := await asyncio.shield(fleet.spawn(run())), BatonError):
        raise result
    return result


@contextlib.asynccontextmanager
async def new_update(fleet: Fleet, engines: Sequence[Engine]) -> AsyncIterator[str]:
    """A name that ties an update's commands together. If the block fails, the engines forget what they got."""

    async def discard() -> None:
        with contextlib.suppress(BatonError):
            await to_survivors(engines, DiscardWeights("", update))

    update = secrets.token_hex(8)
    try:
        yield update
    except BaseException:
        await asyncio.shield(fleet.spawn(discard()))
        raise


async def _reachable(fleet: Fleet, model: str) -> list[Engine]:
    await refresh(fleet.serving(model))
    if engines := [engine for engine in fleet.serving(model) if engine.status and not engine.leaving]:
        return engines
    raise Unavailable(f"no engine of {model} answers, so nothing was changed")


async def _upload(engines: list[Engine], source: Source, update: str) -> list[Engine]:
    """Returns those that have all of it."""
    if isinstance(source, str):
        return engines
    offset, pending = 0, bytearray()
    async for chunk in source:
        pending += chunk
        while len(pending) >= PIECE_BYTES:
            engines = list(await to_survivors(engines, UploadWeights("", offset, bytes(pending[:PIECE_BYTES]), update)))
            offset += PIECE_BYTES
            del pending[:PIECE_BYTES]
    return list(await to_survivors(engines, UploadWeights("", offset, bytes(pending), update)))


def _path(source: Source) -> str:
    return source if isinstance(source, str) else ""


def _stamp(fleet: Fleet, model: str, item: str) -> int:
    current = fleet.plan.current.revision(model, item)
    return stamp_after(current.stamp if current else 0)
