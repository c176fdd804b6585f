"""For a worker whose main loop is asyncio's."""

import asyncio
from collections.abc import Awaitable, Callable

import uvloop

from baton.workers.context import Context


def run_async(main: Callable[[asyncio.Event], Awaitable[None]], context: Context) -> None:
    """Run `main(stop)`, and beat for as long as the loop turns. `stop` is set when the worker is to finish."""

    async def supervised() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def beat() -> None:
            context.beat()
            loop.call_later(0.5, beat)

        beat()
        context.on_stop(lambda: loop.is_closed() or loop.call_soon_threadsafe(stop.set))
        await main(stop)

    uvloop.run(supervised())
