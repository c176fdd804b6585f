"""Commands for all engines at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from baton.request.commands import DiscardWeights, StageWeights, UpdateWeights, UploadWeights
from baton.request.errors import BatonError, Unavailable
from baton.router.links.link import Control
from baton.router.members.engine import Engine

PIECE_BYTES = 1 << 20
REFRESH_SECONDS = 2.0


async def refresh(engines: Sequence[Engine]) -> None:
    await asyncio.gather(*(engine.refresh(REFRESH_SECONDS) for engine in engines))


async def broadcast(engines: Sequence[Engine], command: Control) -> None:
    """Wait for every engine, then raise the first refusal, with its engine's name."""

    async def send(engine: Engine) -> None:
        async with engine.watched():
            await engine.link.control(command)

    results = await asyncio.gather(*map(send, engines), return_exceptions=True)
    if not isinstance(command, UploadWeights):
        await refresh(engines)
    for engine, result in zip(engines, results, strict=True):
        if isinstance(result, BatonError):
            who = "" if engine.name in result.message else f"{engine.name}: "
            raise type(result)(who + result.message, result.param)
        if result is not None:
            raise result


async def update_weights(
    engines: Sequence[Engine], source: str | AsyncIterator[bytes], version: int | None, finish_running: bool
) -> None:
    """Load a folder, or the bytes of a safetensors file, everywhere. No engine switches unless all have loaded it."""
    await refresh(engines)
    for engine in engines:
        if engine.status is None:  # it would come back with the old weights
            raise Unavailable(f"{engine.name} is out of service, so no weights were changed: try again or remove it")
    if version is None:
        version = 1 + max(engine.status.weight_version for engine in engines if engine.status)
    try:
        if not isinstance(source, str):
            await _upload(engines, source)
        await broadcast(engines, StageWeights("", source if isinstance(source, str) else None))
    except BaseException:
        with contextlib.suppress(BatonError):
            await asyncio.shield(broadcast(engines, DiscardWeights("")))
        raise
    await asyncio.shield(broadcast(engines, UpdateWeights("", version, finish_running)))


async def _upload(engines: Sequence[Engine], chunks: AsyncIterator[bytes]) -> None:
    offset, pending = 0, bytearray()
    async for chunk in chunks:
        pending += chunk
        while len(pending) >= PIECE_BYTES:
            await broadcast(engines, UploadWeights("", offset, bytes(pending[:PIECE_BYTES])))
            offset += PIECE_BYTES
            del pending[:PIECE_BYTES]
    await broadcast(engines, UploadWeights("", offset, bytes(pending)))
