"""One event loop on a thread of its own, so that clients work alike in scripts, notebooks and other event loops."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process id, since a forked child has no threads


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    if (pid := os.getpid()) not in _loops:
        loop = uvloop.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name="baton-rollouts", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(work, _loops[pid])


def run(work: Coroutine[Any, Any, T]) -> T:
    future = submit(work)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


async def run_async(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(submit(work))
