"""One event loop on a thread of its own, so that clients work alike in scripts, notebooks and other event loops."""

import asyncio
import os
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

_THREAD = "baton-rollouts"
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process id, since a forked child has no threads


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


def run(work: Coroutine[Any, Any, T]) -> T:
    """Waits on a bare lock, which is less work for both threads than a `Future`. Ctrl-C cancels the work."""
    if sys.is_finalizing() or threading.current_thread().name == _THREAD:  # nobody would do the work
        work.close()
        raise RuntimeError("a blocking rollouts call cannot be made from `on_progress`, a finalizer or after exit")
    loop, done, tasks = _loop(), threading.Lock(), list[asyncio.Task[T]]()

    def start() -> None:
        tasks.append(loop.create_task(work))
        tasks[0].add_done_callback(lambda _: done.release())

    done.acquire()
    loop.call_soon_threadsafe(start)
    try:
        done.acquire()
    except BaseException:  # Ctrl-C
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        raise
    return tasks.pop().result()


async def run_async(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(submit(work))


def _loop() -> asyncio.AbstractEventLoop:
    if (pid := os.getpid()) not in _loops:
        loop = uvloop.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return _loops[pid]
