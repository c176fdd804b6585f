"""A server's engines of one model obey another router's commands as if they were one engine."""

import asyncio
import contextlib
import zlib
from typing import assert_never

from baton.request import commands
from baton.request.commands import Done, PrepRecv, Relayed, RemoteSend, Reply
from baton.request.errors import BatonError, EngineLost, Unavailable
from baton.request.revisions import WEIGHTS, Hold, UpdateLost
from baton.router.control.commands import refresh, set_hold, to_survivors
from baton.router.control.updates import commit, list_tensors
from baton.router.members.engine import Engine
from baton.router.members.fleet import Fleet
from baton.router.members.prefixes import block_hashes


async def relay(fleet: Fleet, model: str, command: Relayed) -> Reply:
    """No model means all engines."""
    fleet.plan.read()
    engines = fleet.serving(model)
    match command:
        case PrepRecv():
            return await _reserve(fleet, model, command)
        case RemoteSend():
            return await _sender(engines, command).ask(command)
        case commands.Release():
            ending = {engine: fleet.spawn(engine.end_lease(command.name)) for engine in engines}
            if answering := [task for engine, task in ending.items() if engine.status]:
                await asyncio.wait(answering, timeout=fleet.settings.health_timeout)
        case commands.Pause() | commands.Drain() | commands.Resume():
            await set_hold(fleet.plan, engines, command)
        case commands.Remind():
            _remind(fleet, model, command)
            await refresh(engines)
        case commands.UploadWeights() | commands.StageWeights() | commands.DiscardWeights():
            await to_survivors(engines, command)
        case commands.UpdateWeights() | commands.LoadAdapter() | commands.UnloadAdapter():
            return await commit(fleet, engines, command)
        case commands.ListTensors():
            return (await list_tensors(fleet, model))[1]
        case commands.ReadCopy():
            return await _read_copy(engines, command)
        case _:
            assert_never(command)
    return Done("")


def lease_holder(engines: list[Engine], name: str) -> Engine:
    """The engine for a lease of this name. Every API worker comes to the same answer without being told."""
    engines = [engine for engine in engines if engine.state == "up"]
    decoders = [engine for engine in engines if engine.role != "prefill"] or engines
    if not decoders:
        raise Unavailable("no engine is in service")
    return sorted(decoders, key=lambda engine: engine.name)[zlib.crc32(name.encode()) % len(decoders)]


async def _reserve(fleet: Fleet, model: str, command: PrepRecv) -> Reply:
    engine = lease_holder(fleet.able(model, command.adapter), command.name)
    try:
        return await engine.ask(command)
    except (asyncio.CancelledError, EngineLost):  # the caller will never learn of the lease, if there is one
        fleet.spawn(engine.end_lease(command.name))
        raise


def _sender(engines: list[Engine], command: RemoteSend) -> Engine:
    able = [engine for engine in engines if engine.status and engine.serves(command.adapter)]  # drained ones too
    if not able:
        raise EngineLost("no engine is in service")
    hashes = block_hashes(command.tokens, command.adapter, command.cache_salt)
    return min(able, key=lambda e: (e.state == "behind", -e.prefixes.match(hashes), e.role == "decode", e.load))


def _remind(fleet: Fleet, model: str, command: commands.Remind) -> None:
    """The next health check passes it on."""
    if command.newest:
        fleet.learn(model, {WEIGHTS: command.newest})
    if command.hold:
        with fleet.plan.edit() as plan:
            for engine in fleet.serving(model):
                if plan.holds.get(engine.name, Hold()).stamp < command.hold.stamp:
                    plan.holds[engine.name] = command.hold


async def _read_copy(engines: list[Engine], command: commands.ReadCopy) -> Reply:
    """Always from the same one, since equal weights can lie in different files."""
    refusal: BatonError = UpdateLost("no engine of the server has that copy any more")
    for engine in engines:
        with contextlib.suppress(EngineLost, UpdateLost):
            return await engine.ask(command)
    raise refusal
