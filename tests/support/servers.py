"""Start any `baton` command as a real process, on a free loopback port, and always stop it."""

import contextlib
import http.client
import itertools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

BATON = [sys.executable, "-m", "baton"]
_CRASH = re.compile(r"ERROR (\S+): \1 failed\nTraceback.{0,4000}", re.DOTALL)
# From 32768 on, the kernel may give a port to any socket while its server starts. Each test process has its own share.
_SHARE = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = range(20000 + _SHARE, 32768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
_next_ports = itertools.islice(itertools.cycle(_PORTS), random.SystemRandom().randrange(len(_PORTS)), None)


def wait_for(condition: Callable[[], Any], timeout: float = 60, what: str = "the condition") -> Any:
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.02)
    return value


def free_port() -> int:
    for port in itertools.islice(_next_ports, len(_PORTS)):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("there is no free port")


def is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Server:
    port: int
    process: subprocess.Popen
    log_path: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        """Standard output and standard error so far."""
        return self.log_path.read_text(errors="replace")

    def show_log(self) -> None:
        if "pytest" in sys.modules:  # which shows it only if the test failed
            print(self.log[-8000:])

    @contextlib.contextmanager
    def open(
        self, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """GET, or POST if there is a body: bytes as they are, anything else as JSON. Leaving hangs up."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
            headers = {"content-type": "application/json", **(headers or {})}
            connection.request("GET" if body is None else "POST", path, data, headers)
            with connection.getresponse() as response:
                if response.status == 500:  # only the log has the cause, and a shared server's is shown too late
                    self.show_log()
                yield response

    def call(self, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> tuple[int, Any]:
        """The status, and the reply: decoded if it is JSON, otherwise text."""
        with self.open(path, body, headers) as response:
            text = response.read().decode()
            is_json = response.getheader("content-type", "").startswith("application/json")
            return response.status, json.loads(text) if is_json else text

    def post_without_reading(self, path: str, body: Any) -> socket.socket:
        client, data = socket.create_connection(("127.0.0.1", self.port)), json.dumps(body)
        client.sendall(f"POST {path} HTTP/1.1\r\nhost: test\r\ncontent-length: {len(data)}\r\n\r\n{data}".encode())
        return client

    def healthy(self) -> bool:
        try:
            return self.call("/health")[0] == 200
        except (OSError, http.client.HTTPException):
            return False

    def metric(self, name: str) -> float:
        """Summed over its labels."""
        samples = [line.rsplit(" ", 1) for line in self.call("/metrics")[1].splitlines() if not line.startswith("#")]
        values = [float(value) for series, value in samples if series.partition("{")[0] == name]
        assert values, f"/metrics has no {name}"
        return sum(values)

    def workers(self) -> dict[str, psutil.Process]:
        """The live children by name, such as "engine-0", "api-0" or "worker-1"."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error, ValueError):
                words = child.cmdline()
                found[words[words.index("baton.workers") + 1]] = child
        return found

    def wait_until(self, condition: Callable[[], Any], timeout: float = 120) -> Any:
        """As `wait_for`, but it fails at once if the server exits, and shows the log."""
        try:
            value = wait_for(lambda: condition() or self.process.poll() is not None, timeout)
        except TimeoutError as error:
            raise TimeoutError(f"{error}; the log ends:\n{self.log[-4000:]}") from None
        assert self.process.poll() is None, f"the server exited with {self.process.returncode}:\n{self.log[-4000:]}"
        return value


@contextlib.contextmanager
def running(
    *arguments: object,
    env: Mapping[str, str] | None = None,
    port: int | None = None,
    ready: Callable[[Server], Any] | None = Server.healthy,
    ulimit: Sequence[str] = (),
) -> Iterator[Server]:
    """Run `baton ARGUMENTS --port N` in a process group of its own. With `ready=None` it does not wait.

    Each of `ulimit` is the arguments of one call of the shell's command. A child that ends in an exception is a
    failure, since its restart and the failover would hide that from every client.
    """
    port = port or free_port()
    with tempfile.TemporaryDirectory() as folder, (log_path := Path(folder, "log")).open("wb") as log:
        process = subprocess.Popen(
            [*_under(ulimit), *BATON, *map(str, arguments), "--port", str(port)],
            stdout=log,
            stderr=log,
            env={**os.environ, "TMPDIR": folder, **(env or {})},
            start_new_session=True,
        )
        server = Server(port, process, log_path)
        try:
            if ready:
                server.wait_until(lambda: ready(server))
            yield server
            assert not (crash := _CRASH.search(server.log)), crash[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            server.show_log()


def _under(ulimit: Sequence[str]) -> list[str]:
    return ["sh", "-c", "".join(f"ulimit {limit} && " for limit in ulimit) + 'exec "$@"', "sh"] if ulimit else []


def run_baton(*arguments: object, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run a command that ends by itself."""
    command = [*BATON, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, env={**os.environ, **(env or {})})
