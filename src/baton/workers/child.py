"""A local worker's process: it runs the worker's function, answers its parent, and dies with it."""

import contextlib
import io
import os
import pickle
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

from baton.workers import metrics
from baton.workers.context import Context
from baton.workers.local import PARENTS_SIGNALS, REPORTS, STOP, Orders
from baton.workers.logs import configure_logging
from baton.workers.orphans import signal_when_orphaned


def main() -> None:
    for number in PARENTS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PARENTS_SIGNALS)
    name, reader, writer = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    incoming, outgoing = Pipe(reader, writable=False), Pipe(writer, readable=False)
    try:
        orders: Orders = pickle.loads(incoming.recv_bytes())
    except EOFError:
        sys.exit(1)
    for descriptor in (reader, writer, *orders.sockets):
        os.set_inheritable(descriptor, False)
    if orders.die_with_thread:
        signal_when_orphaned(signal.SIGKILL)  # ends even a child that is stopped or holds the GIL
    sys.path[:] = orders.path
    configure_logging(name)
    if folder := os.environ.get(metrics.VARIABLE):
        metrics.share_metrics(Path(folder))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # a user's `print` shows at once, also in a file
    sending = threading.Lock()

    def report() -> None:
        with sending, contextlib.suppress(OSError):
            outgoing.send_bytes(REPORTS.encode(context.report())[0])

    def answer_parent() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if incoming.recv_bytes() == STOP:
                    context.stop()
                report()
        os._exit(1)

    sockets = [socket.socket(fileno=descriptor) for descriptor in orders.sockets]
    context = Context(name, *orders.place, restarts=orders.restarts, sockets=sockets, on_change=report)
    # A service manager signals the whole group at once, but engines must outlast the front ends that drain.
    signal.signal(signal.SIGTERM, lambda *_: context.note_signal())
    threading.Thread(target=answer_parent, name="supervised", daemon=True).start()
    sys.exit(0 if context.run(orders.target, lambda: pickle.loads(orders.config)) else 1)
