"""Commands for several engines at once."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from baton.request.commands import Drain, Pause, Question, Reply, Resume, hold_of
from baton.request.errors import BatonError, EngineLost, Unavailable
from baton.request.revisions import Hold, UpdateLost, stamp_after
from baton.router.control.plan import SharedPlan
from baton.router.members.engine import Engine

REFRESH_SECONDS = 2.0


async def refresh(engines: Sequence[Engine]) -> None:
    await asyncio.gather(*(engine.refresh(REFRESH_SECONDS) for engine in engines))


async def to_survivors(
    engines: Sequence[Engine], command: Question, one_is_enough: bool = False
) -> dict[Engine, Reply]:
    """The replies of those that are still there, at least one. The others catch up later.

    It waits for all, and then raises the first refusal with its engine's name, unless `one_is_enough` and one obeyed.
    """
    replies, errors = await _ask_all(engines, command)
    refusals = [error for error in errors if not isinstance(error, EngineLost | UpdateLost)]
    if replies and (one_is_enough or not refusals):
        return replies
    raise next(iter(refusals + errors), EngineLost("no engine is in service"))


async def set_hold(plan: SharedPlan, engines: Sequence[Engine], command: Pause | Drain | Resume) -> None:
    """An engine that is out of reach is told when it returns."""
    if not engines:
        raise Unavailable("no engine is in service")
    with plan.edit() as edited:
        old = {engine.name: edited.holds.get(engine.name, Hold()) for engine in engines}
        command = replace(command, stamp=command.stamp or stamp_after(max(hold.stamp for hold in old.values())))
        edited.holds |= {name: hold_of(command, hold) for name, hold in old.items()}
    _, errors = await _ask_all(engines, command)
    await refresh(engines)
    for error in errors:
        if not isinstance(error, EngineLost):
            raise error


async def _ask_all(engines: Sequence[Engine], command: Question) -> tuple[dict[Engine, Reply], list[BatonError]]:
    results = await asyncio.gather(*(engine.ask(command) for engine in engines), return_exceptions=True)
    replies, errors = {}, []
    for engine, result in zip(engines, results, strict=True):
        if isinstance(result, BatonError):
            who = "" if engine.name in result.message else f"{engine.name}: "
            errors.append(type(result)(who + result.message, result.param))
        elif isinstance(result, BaseException):
            raise result
        else:
            replies[engine] = result
    return replies, errors
