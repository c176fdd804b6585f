"""The server behind `baton chat MODEL`: a `baton serve` that only this process can use, and that ends with it."""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator

import typer

from baton.workers.orphans import signal_when_orphaned


@contextlib.contextmanager
def private_server(model: str, quantize: str) -> Iterator[tuple[str, str]]:
    """Gives its URL and API key. Its warnings, errors and download progress go to this process's standard error."""
    key = secrets.token_urlsafe()
    flags = ["--quantize", quantize, "--host", "127.0.0.1", "--port", "0", "--drain-timeout", "0"]
    logs = ["--log-level", "warning", "--log-format", "text"]
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "baton", "serve", *flags, *logs, "--", model],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "BATON_API_KEY": key, "BATON_CLUSTER_KEY": ""},
        start_new_session=True,  # Ctrl-C is for the reply, and must not reach it
        preexec_fn=lambda: signal_when_orphaned(signal.SIGTERM),
    ) as server:
        try:
            assert server.stdout
            ready = next(filter(None, (re.search(r"ready at (http\S+)", line) for line in server.stdout)), None)
            if ready is None:
                raise typer.Exit(server.wait() or 1)  # it has said why
            yield ready[1], key
        finally:
            server.terminate()
            server.communicate()
