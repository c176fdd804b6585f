"""Keeps workers running: a dead, frozen or stalled one is replaced, with back-off."""

import logging
import math
import select
import signal
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol, Self

from baton.request.errors import SetupError
from baton.workers.context import OUT_OF_MEMORY
from baton.workers.launcher import Launcher, Place, Process, Worker
from baton.workers.local import LocalLauncher

log = logging.getLogger(__name__)

_TICK = 0.25
_SILENCE_LIMIT = 10.0  # for a process that does not even answer; its `stall_timeout`, if that is shorter
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 10.0
_SETTLED = 30.0  # a worker that has been ready for this long starts its back-off afresh


class Companion(Protocol):
    """Other work of the command's process, done inside `Supervisor.poll`."""

    @property
    def descriptors(self) -> Sequence[int]: ...

    def due(self) -> float:
        """The `time.monotonic()` at which it has something to do even if no descriptor turns readable."""

    def act(self) -> None: ...


@dataclass
class _Life:
    """What is known of one process. Times are on the supervisor's clock."""

    process: Process
    heard_at: float
    beat_at: float
    beats: int = 0
    ready_at: float | None = None
    failure: str | None = None
    stopping: bool = False


@dataclass
class _Post:
    """One worker, across its lives."""

    worker: Worker
    launcher: Launcher
    place: Place
    life: _Life | None = None
    info: Any = None
    proven: bool = False  # it has been ready once, so its settings work
    restarts: int = 0
    delay: float = _FIRST_DELAY
    start_at: float = 0.0  # infinite once it is not to start again
    failure: str | None = None  # why an optional worker could not start
    kill_at: float = math.inf  # finite once it is dismissed


class Supervisor:
    """Does its work inside `poll`, which `wait_ready`, `run` and `stop` call. Leaving its block kills what is left.

    `on_exit(name, reason)` is called when a worker that has been ready ends unasked.
    """

    def __init__(self, ray: str | None = None, on_exit: Callable[[str, str], None] = lambda name, reason: None) -> None:
        self._ray: Launcher | None = None
        if ray:
            if find_spec("ray") is None:
                raise SetupError("--ray needs Ray; install Baton with its [ray] extra")
            from baton.workers.ray import RayLauncher

            self._ray = RayLauncher(ray)
        self._local = LocalLauncher()
        self._on_exit = on_exit
        self._posts: dict[str, _Post] = {}
        self._clock, self._polled_at, self._ask_at = 0.0, time.monotonic(), 0.0
        self._signals = 0
        self.folder = self._local.folder.path  # private, and removed at the end
        self.companion: Companion | None = None

    def subfolder(self, name: str) -> Path:
        """Like `folder`, it is made again if something removes it."""
        return self._local.folder.subfolder(name)

    def start(self, workers: Sequence[Worker]) -> dict[str, str]:
        """Start the workers without waiting, and return each one's `Context.address` by name."""
        remote = [worker for worker in workers if worker.on_ray and self._ray]
        local = [worker for worker in workers if not (worker.on_ray and self._ray)]
        for launcher, group in ((self._ray, remote), (self._local, local)):
            if launcher and group:
                for worker, place in zip(group, launcher.place(group), strict=True):
                    self._posts[worker.name] = post = _Post(worker, launcher, place)
                    self._launch(post)
        return {worker.name: self._posts[worker.name].place.address for worker in workers}

    def wait_ready(self) -> dict[str, Any]:
        """What each worker passed to `Context.ready`, by name. Raises `SetupError` if one ends before that."""
        while not all(post.proven or post.worker.optional for post in self._posts.values()):
            if self._signals:
                raise KeyboardInterrupt
            self.poll()
        return {name: post.info for name, post in self._posts.items()}

    def info(self, name: str) -> Any:
        """What the worker last passed to `Context.ready`, or None if it has never been ready."""
        return self._posts[name].info

    def failure(self, name: str) -> str | None:
        """Why an optional worker ended before it was ever ready."""
        return self._posts[name].failure

    def dismiss(self, names: Collection[str], timeout: float = 10) -> None:
        """As `stop`, without waiting. Once a worker is gone it is forgotten, and its name can be used again."""
        for post in (self._posts[name] for name in names):
            post.start_at, post.kill_at = math.inf, self._clock + timeout
            if post.life:
                self._ask_to_stop(post.life)

    def __contains__(self, name: str) -> bool:
        return name in self._posts

    def catch_signals(self) -> None:
        """From now on SIGTERM or SIGINT ends `wait_ready` or `run`, and a second one ends the patience of `stop`."""

        def count(*_: object) -> None:
            self._signals += 1

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, count)

    def run(self) -> None:
        """Watch the workers until a signal has been caught."""
        while not self._signals:
            self.poll()

    def stop(self, names: Collection[str] | None = None, timeout: float = 10) -> None:
        """Ask these workers, or all, to finish. Those that are not gone after `timeout` seconds are killed."""
        if names is None:
            self.companion = None  # which might start more
        posts = [post for name, post in self._posts.items() if names is None or name in names]
        deadline = time.monotonic() + timeout
        for post in posts:
            post.start_at = math.inf
        self.poll(0)  # one may just have become ready
        for post in posts:
            if post.life:
                self._ask_to_stop(post.life)
        while lives := [post.life for post in posts if post.life]:
            if time.monotonic() >= deadline or self._signals > 1:
                for life in lives:
                    life.process.kill()
            self.poll(0.02)

    def poll(self, timeout: float = _TICK) -> None:
        """Wait up to `timeout` for news, then act on it."""
        poller = select.poll()
        for post in self._posts.values():
            for descriptor in post.life.process.descriptors if post.life else ():
                poller.register(descriptor, select.POLLIN)
        if self.companion:
            for descriptor in self.companion.descriptors:
                poller.register(descriptor, select.POLLIN)
            timeout = max(0.0, min(timeout, self.companion.due() - time.monotonic()))
        poller.poll(min(timeout, _TICK) * 1000)
        # Time in which this process did not run (Ctrl-Z, a suspended laptop) is not held against the workers.
        now = time.monotonic()
        self._clock, self._polled_at = self._clock + min(now - self._polled_at, 1.0), now
        if ask := self._clock >= self._ask_at:
            self._ask_at = self._clock + _TICK
            self._local.folder.keep()
        for post in self._posts.values():
            if post.life:
                self._watch(post, post.life, ask)
            elif self._clock >= post.start_at:
                post.restarts += 1
                self._launch(post)
        self._posts = {name: post for name, post in self._posts.items() if post.life or post.kill_at == math.inf}
        if self.companion:
            self.companion.act()

    def close(self) -> None:
        try:
            self.stop(timeout=0)
        finally:
            self._local.close()
            if self._ray:
                self._ray.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _launch(self, post: _Post) -> None:
        process = post.launcher.launch(post.worker, post.place, post.restarts)
        post.life = _Life(process, self._clock, self._clock)
        log.debug("%s is starting (%s)", post.worker.name, process.label)

    def _ask_to_stop(self, life: _Life) -> None:
        if life.ready_at is None:
            life.process.kill()  # it has no work in hand
        elif not life.stopping:
            life.process.stop()
        life.stopping = True

    def _watch(self, post: _Post, life: _Life, ask: bool) -> None:
        for report in life.process.reports():
            life.heard_at = self._clock
            life.failure = life.failure or report.failure
            if report.beats != life.beats or life.ready_at is None:
                life.beats, life.beat_at = report.beats, self._clock
            if report.ready and life.ready_at is None:
                life.ready_at, post.info, post.proven = self._clock, report.info.value, True
                if post.restarts:
                    log.info("%s is back (%s)", post.worker.name, life.process.label)
            if report.signalled and not self._signals:
                self._ask_to_stop(life)
        if how := life.process.ended():
            self._handle_end(post, life, life.failure or f"{post.worker.name} {how}")
        elif ask:
            life.process.ask()
            life.failure = life.failure or self._fault(post, life)
            # Also after a failure that it reported: threads that it left behind must not keep it alive.
            if life.failure or self._clock >= post.kill_at:
                life.process.kill()

    def _fault(self, post: _Post, life: _Life) -> str | None:
        stall_timeout = post.worker.stall_timeout or math.inf
        if life.ready_at is None:  # loading can take any time, and the first start has a person watching
            limit = 6 * _SILENCE_LIMIT if post.proven and post.launcher is self._local else math.inf
        elif self._clock - life.beat_at > stall_timeout:
            return f"{post.worker.name} made no progress for {stall_timeout:g} s"
        else:
            limit = _SILENCE_LIMIT
        if self._clock - life.heard_at > 1 and life.process.working():
            life.heard_at = self._clock
        return f"{post.worker.name} was frozen for {limit:g} s" if self._clock - life.heard_at > limit else None

    def _handle_end(self, post: _Post, life: _Life, reason: str) -> None:
        post.life = None
        if self._signals and life.failure is None:  # a signal to the whole group reached it too
            post.start_at = math.inf
        if post.start_at == math.inf:
            return
        if not post.proven:
            if reason == f"{OUT_OF_MEMORY} for {post.worker.name}":
                reason += f"; {post.worker.memory_advice}"
            elif life.failure is None and life.process.killed:
                reason += f" while it started; if {OUT_OF_MEMORY}, {post.worker.memory_advice}"
            post.start_at, post.failure = math.inf, reason
            if post.worker.optional:
                return
            raise SetupError(reason)
        if post.worker.restart:
            if life.ready_at is not None and self._clock - life.ready_at > _SETTLED:
                post.delay = _FIRST_DELAY
            log.warning("%s; restarting it in %.1f s", reason, post.delay)
            post.start_at, post.delay = self._clock + post.delay, min(2 * post.delay, _LONGEST_DELAY)
        else:
            log.error("%s", reason)
            post.start_at = math.inf
        self._on_exit(post.worker.name, reason)
