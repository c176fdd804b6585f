"""Runs what `baton serve` runs, less HTTP, on two threads of this process: an engine, and a router's event loop."""

import asyncio
import contextlib
import tempfile
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Any, TypeVar

from baton.engine.config import EngineConfig
from baton.engine.process import run_engine
from baton.frontend import Frontend, Frontends, Options
from baton.request.errors import Unavailable
from baton.router import Router, RouterSettings
from baton.wire import create_transport
from baton.workers import Context

T = TypeVar("T")

_NEVER = 1e9  # seconds. With one engine there is nowhere else to go, however long a step or a queue is


class Host:
    """The loop has a thread of its own, so callers may have a running loop (as in a notebook), or be many threads."""

    def __init__(self, config: EngineConfig, defaults: Options | None = None) -> None:
        self._defaults = defaults
        self._folder = tempfile.TemporaryDirectory(prefix="baton-")
        self._context = Context(config.name, f"ipc://{self._folder.name}/engine")
        self._closing: Future[None] = Future()
        self._engine_ended: Future[None] = Future()
        self._front: Future[tuple[asyncio.AbstractEventLoop, Frontends]] = Future()
        self._threads = [
            threading.Thread(target=self._run_engine, args=(config,), name="baton-engine", daemon=True),
            threading.Thread(target=lambda: asyncio.run(self._run_router(config)), name="baton-router", daemon=True),
        ]
        for thread in self._threads:
            thread.start()
        try:
            self.call(lambda _: asyncio.sleep(0))
        except BaseException:
            # Without waiting: after Ctrl-C the engine may be in the middle of a download.
            self._closing.set_result(None)
            raise

    @property
    def frontends(self) -> Frontends:
        """Only for use in the work that `call` runs."""
        return self._front.result()[1]

    def call(self, work: Callable[[Frontend], Awaitable[T]]) -> T:
        """Ctrl-C cancels the work. If the engine ends, its error is raised."""
        loop, frontends = self._front.result()

        async def run() -> T:
            await frontends.router.ready()
            return await work(await frontends.get())

        if not self._closing.done():
            result = asyncio.run_coroutine_threadsafe(run(), loop)
            try:
                wait(list[Future[Any]]([result, self._engine_ended]), return_when=FIRST_COMPLETED)
                if result.done() and not self._closing.done():
                    return result.result()
            finally:
                with contextlib.suppress(RuntimeError):  # the loop is closed
                    result.cancel()
        self._engine_ended.result()
        raise Unavailable("this LLM is closed")

    def close(self) -> None:
        self._closing.set_result(None)
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector may call this from anywhere
                thread.join()

    def _run_engine(self, config: EngineConfig) -> None:
        try:
            with self._folder:
                run_engine(replace(config, folder=self._folder.name), self._context)
        except Exception as error:
            self._engine_ended.set_exception(error)
        else:
            self._engine_ended.set_result(None)

    async def _run_router(self, config: EngineConfig) -> None:
        settings = RouterSettings(health_timeout=_NEVER, queue_timeout=_NEVER, queue=int(_NEVER))
        try:
            async with Router(settings) as router:
                router.add_local(config.name, create_transport(), self._context.address)
                self._front.set_result((asyncio.get_running_loop(), Frontends(router, self._defaults)))
                await asyncio.wrap_future(self._closing)
        finally:
            self._context.stop()  # after the router, which would log the engine as lost
