"""Workers as children of this process. The other side of the two pipes is in `child`."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection as Pipe
from typing import NamedTuple

import psutil

from baton.wire import Codec
from baton.workers.context import Report
from baton.workers.folder import PrivateFolder
from baton.workers.launcher import Launcher, Place, Process, Worker

# A terminal sends these to the whole group, and the parent acts on them. A child starts with them blocked.
PARENTS_SIGNALS = (signal.SIGINT, signal.SIGHUP)
ASK, STOP = b"ask", b"stop"
REPORTS = Codec[Report](Report, inline_bytes=sys.maxsize)


class Orders(NamedTuple):
    """The first message to a child."""

    target: str
    config: bytes  # unpickled once `path` is in force
    path: list[str]
    place: Place
    restarts: int
    sockets: list[int]
    die_with_thread: bool


class LocalLauncher(Launcher):
    def __init__(self) -> None:
        self.folder = PrivateFolder()

    def place(self, workers: Sequence[Worker]) -> list[Place]:
        return [Place(f"ipc://{self.folder.path / worker.name}", "127.0.0.1", len(workers)) for worker in workers]

    def launch(self, worker: Worker, place: Place, restarts: int) -> Process:
        return _Child(worker, place, restarts)

    def close(self) -> None:
        self.folder.close()


class _Child(Process):
    """Not `multiprocessing`'s spawn, which imports the main module again and adds a tracker process."""

    def __init__(self, worker: Worker, place: Place, restarts: int) -> None:
        sockets = [shared.fileno() for shared in worker.sockets]
        lasting = threading.current_thread() is threading.main_thread()
        orders = Orders(worker.target, pickle.dumps(worker.config), sys.path, place, restarts, sockets, lasting)
        (their_input, our_output), (our_input, their_output) = os.pipe(), os.pipe()
        self._orders, self._reports = Pipe(our_output, readable=False), Pipe(our_input, writable=False)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, PARENTS_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton.workers", worker.name, str(their_input), str(their_output)],
                stdin=subprocess.DEVNULL,
                pass_fds=[their_input, their_output, *sockets],
                env={**os.environ, **worker.env},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(their_input)
            os.close(their_output)
        self._asked = False
        self._cpu_seconds = 0.0
        self.label = f"pid {self._process.pid}"
        self.descriptors = [our_input]
        self._send(pickle.dumps(orders))

    def ask(self) -> None:
        if not self._asked:  # one question at a time, so that a stopped child's pipe never fills
            self._asked = True
            self._send(ASK)

    def reports(self) -> list[Report]:
        reports = []
        try:
            while self.descriptors and self._reports.poll():
                reports.append(REPORTS.decode([self._reports.recv_bytes()]))
                self._asked = False
        except (EOFError, OSError):
            self.descriptors = []
        return reports

    def ended(self) -> str | None:
        if (code := self._process.poll()) is None or (self.descriptors and self._reports.poll()):
            return None
        self.descriptors = []
        self._orders.close()
        self._reports.close()
        self.killed = -code in (signal.SIGKILL, signal.SIGABRT, signal.SIGSEGV)
        return f"exited with status {code}" if code >= 0 else f"was ended by a signal ({signal.strsignal(-code)})"

    def working(self) -> bool:
        before = self._cpu_seconds
        with contextlib.suppress(psutil.Error):
            self._cpu_seconds = sum(psutil.Process(self._process.pid).cpu_times()[:2])
        return self._cpu_seconds > before

    def stop(self) -> None:
        self._send(STOP)

    def kill(self) -> None:
        self._process.kill()

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # it has ended, which `ended` tells
            self._orders.send_bytes(message)
