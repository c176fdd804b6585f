"""A worker's side of supervision."""

import errno
import logging
import socket
import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from msgspec import Struct

from baton.request.errors import BatonError, OutOfMemory
from baton.wire import Boxed

log = logging.getLogger(__name__)

OUT_OF_MEMORY = "there is not enough memory"  # every such failure says this


class Report(Struct, array_like=True):
    """A worker's state, as it tells its supervisor."""

    beats: int = 0
    ready: bool = False
    info: Any = None  # `Boxed`, in the first report that is ready
    failure: str | None = None
    signalled: bool = False  # it got SIGTERM, and leaves it to the supervisor when to stop


class Context:
    """The second argument of a worker's function. A test can make one, and run the function in a thread."""

    def __init__(
        self,
        name: str,
        address: str,
        host: str = "127.0.0.1",
        sharers: int = 1,
        restarts: int = 0,
        sockets: Sequence[socket.socket] = (),
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.name = name
        self.address = address  # where to listen; the same after a restart
        self.host = host  # this machine, as the other workers reach it
        self.sharers = sharers  # how many of the workers that were started with it, itself too, are on this machine
        self.restarts = restarts
        self.sockets = list(sockets)
        self.stopping = False
        self._on_change = on_change
        self._on_stop: list[Callable[[], object]] = []
        self._lock = threading.Lock()
        self._state = Report()

    def ready(self, info: object = None) -> None:
        """Start-up is over. `info` is anything that `baton.wire` encodes, for `Supervisor.wait_ready`."""
        with self._lock:
            self._state.ready, self._state.info = True, Boxed(info)
        self._on_change()

    @property
    def is_ready(self) -> bool:
        return self._state.ready

    def beat(self) -> None:
        """Call on every turn of the main loop, and at least once a second when idle."""
        self._state.beats += 1

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Called, from another thread, when `stopping` turns true: finish the work in hand, then return."""
        with self._lock:
            if not self.stopping:
                self._on_stop.append(callback)
                return
        callback()

    def stop(self) -> None:
        with self._lock:
            self.stopping, callbacks, self._on_stop = True, self._on_stop, []
        for callback in callbacks:
            callback()

    def note_signal(self) -> None:
        self._state.signalled = True

    def report(self) -> Report:
        with self._lock:
            state = self._state
            report, state.info = Report(state.beats, state.ready, state.info, state.failure, state.signalled), None
        return report

    def run(self, target: str, config: Callable[[], object]) -> bool:
        """Run the worker's function to its end. A `BatonError` is reported as one line; others also get logged."""
        try:
            module, _, function = target.partition(":")
            getattr(import_module(module), function)(config(), self)
        except Exception as error:
            cause = error
            while isinstance(cause, ExceptionGroup):
                cause = cause.exceptions[0]
            if isinstance(cause, OutOfMemory):
                self._state.failure = f"{OUT_OF_MEMORY}: {cause.message}"
            elif _lacks_memory(cause) and not self._state.ready:
                self._state.failure = f"{OUT_OF_MEMORY} for {self.name}"
            elif isinstance(cause, BatonError):
                self._state.failure = cause.message
            else:
                log.exception("%s failed", self.name)
                self._state.failure = f"{self.name} failed: {type(cause).__name__}: {cause}"
        self._on_change()
        return self._state.failure is None


def _lacks_memory(error: BaseException | None) -> bool:
    """Whatever it has been wrapped in since."""
    if error is None:
        return False
    return (
        isinstance(error, MemoryError)
        or getattr(error, "errno", None) == errno.ENOMEM
        or type(error).__name__ == "OutOfMemoryError"  # torch's, which is not imported here
        or (isinstance(error, ImportError) and "failed to map segment" in str(error))
        or _lacks_memory(error.__context__)
    )
