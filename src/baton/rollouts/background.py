"""One event loop on a thread of its own, so that clients work alike in scripts, notebooks and other event loops."""

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

_THREAD = "baton-rollouts"
_EXIT_SECONDS = 5  # a user's `on_progress` may be holding the thread
# By process id, since a forked child has no threads.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_threads: dict[int, threading.Thread] = {}
_after_exit: dict[int, threading.Lock] = {}


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


def run(work: Coroutine[Any, Any, T]) -> T:
    """Waits on a bare lock, which is less work for both threads than a `Future`. Ctrl-C cancels the work."""
    if sys.is_finalizing() or threading.current_thread().name == _THREAD:  # nobody would do the work
        work.close()
        raise RuntimeError("a blocking rollouts call cannot be made from `on_progress`, a finalizer or after exit")
    if alone := _after_exit.get(os.getpid()):  # from an `atexit` handler that runs after ours
        with alone:
            return _loop().run_until_complete(work)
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
            thread = threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True)
            thread.start()
            _threads[pid] = thread
    return _loops[pid]


@atexit.register
def _end_thread() -> None:
    """Python ends a daemon thread wherever it is, and one that is inside uvloop or ZeroMQ can crash the process."""
    if thread := _threads.get(pid := os.getpid()):
        _loops[pid].call_soon_threadsafe(_loops[pid].stop)
        thread.join(_EXIT_SECONDS)
        _loops[pid].set_exception_handler(lambda *_: None)  # unfinished tasks, such as a reconnection, are no news
    else:
        _loops[pid] = uvloop.new_event_loop()
    _after_exit[pid] = threading.Lock()
