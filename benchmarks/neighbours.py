"""What one heavy request does to another client: that client's longest wait, /health, and the server's memory.

python -m benchmarks.neighbours [--only WORDS] [--scale 1 0.1] [--seconds 10] [--cap-mb 2000]

The rule is that the other client never waits more than 30 ordinary token gaps or half a second, whichever is more,
that /health answers, and that the memory comes back. The exit status is 1 if a request breaks it.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.heavy_requests import HEAVY, TEXT, Heavy
from tests.support.models import SMOLLM
from tests.support.servers import Server, running

CONFIG = f"""
log-level = "warning"
[models]
chat = {{ model = "{SMOLLM}", quantize = "int8", kv-tokens = 16384, kv-disk = "kv" }}
embed = "sentence-transformers/all-MiniLM-L6-v2"
rerank = "cross-encoder/ms-marco-MiniLM-L6-v2"
[keys]
heavy = "heavy"
neighbour = "neighbour"
"""
KEPT_MB = 64  # what an API worker may keep of a request. An engine also keeps KV, as it should.


class Watch:
    """Another client, who streams one reply after another, and a monitor. A wait for a first token counts too."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.tokens: list[float] = []
        self.health: list[float] = []  # how long each answer took
        self.sizes: list[tuple[float, float]] = []
        self.faults: list[str] = []
        self._seeds = itertools.count()
        self._workers = server.workers()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self.tokens, self.health, self.sizes, self.faults = [], [], [], []
        done = threading.Event()

        def repeat(step: Callable[[threading.Event], None], pause: float) -> None:
            while not done.wait(pause):
                try:
                    step(done)
                except (OSError, http.client.HTTPException, AssertionError) as error:
                    self.faults.append(f"{step.__name__.strip('_')}: {error}")
                    done.wait(0.2)

        with ThreadPoolExecutor(3) as pool:
            loops = [pool.submit(repeat, *each) for each in ((self._stream, 0), (self._ask, 0.1), (self._weigh, 0.05))]
            try:
                self.until_next_token()
                yield
                self.until_next_token()
            finally:
                done.set()
            for loop in loops:
                loop.result()

    def until_next_token(self) -> None:
        before = len(self.tokens)
        self._server.wait_until(lambda: len(self.tokens) > before or self.faults)

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.tokens)] or [float("inf")]

    def megabytes(self) -> tuple[float, float]:
        """Private memory of the API worker, and of the engines, each with its children."""
        sizes = {"api": 0.0, "engine": 0.0}
        for name, worker in self._workers.items():
            with contextlib.suppress(psutil.Error):
                for process in (worker, *worker.children(recursive=True)):
                    info = process.memory_info()
                    sizes[name.partition("-")[0]] += (info.rss - getattr(info, "shared", 0)) / 1e6
        return sizes["api"], sizes["engine"]

    def workers_changed(self) -> bool:
        before, self._workers = self._workers, self._server.workers()
        return before != self._workers

    def _stream(self, done: threading.Event) -> None:
        body = {"model": "chat", "prompt": "Once upon a time", "max_tokens": 40, "seed": next(self._seeds)}
        body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
        with self._server.open(TEXT, body, {"x-api-key": "neighbour"}) as response:
            assert response.status == 200, response.status
            for line in response:
                assert b'"error"' not in line[:20], line
                if line.startswith(b"data: {"):
                    self.tokens.append(time.perf_counter())
                if done.is_set():
                    return

    def _ask(self, done: threading.Event) -> None:
        start = time.perf_counter()
        status, _ = self._server.call("/health")
        self.health.append(time.perf_counter() - start)
        assert status == 200, f"/health is {status}"

    def _weigh(self, done: threading.Event) -> None:
        self.sizes.append(self.megabytes())


def send(server: Server, heavy: Heavy, data: bytes, seconds: float) -> str:
    """The status. The client hangs up after `seconds`."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.connect()
        hang_up = threading.Timer(seconds, connection.sock.shutdown, [socket.SHUT_RDWR])
        hang_up.start()
        try:
            connection.request("POST", heavy.path, data, {"x-api-key": "heavy", **heavy.headers})
            response = connection.getresponse()
            start = response.read(1000)
            while response.read(1 << 20):
                pass
            if response.status >= 500:
                print(json.loads(start)["error"]["message"], file=sys.stderr)
            return str(response.status)
        except (OSError, http.client.HTTPException):
            return "left" if hang_up.finished.wait(0.1) else "cut"
        finally:
            hang_up.cancel()


def measure(server: Server, watch: Watch, heavy: Heavy, scale: float, seconds: float, allowed: float) -> bool:
    bodies = [heavy.encoded(scale) for _ in range(heavy.copies)]
    before = watch.megabytes()
    with watch.watching(), ThreadPoolExecutor(heavy.copies) as pool:
        start = time.perf_counter()
        statuses = sorted(set(pool.map(lambda data: send(server, heavy, data, seconds), bodies)))
        took = time.perf_counter() - start
        server.wait_until(lambda: sum(map(server.metric, ("baton_requests_running", "baton_requests_waiting"))) <= 1)
    with contextlib.suppress(TimeoutError):
        server.wait_until(lambda: watch.megabytes()[0] - before[0] < KEPT_MB / 2, timeout=10)
    later = [now - then for now, then in zip(watch.megabytes(), before, strict=True)]
    peak = [max(sizes) - then for sizes, then in zip(zip(*watch.sizes, before, strict=True), before, strict=True)]
    gap, health = max(watch.gaps), max(watch.health, default=0.0)
    checks = {
        "waited": gap > allowed,
        "/health was slow": health > allowed,
        "memory stayed": later[0] > KEPT_MB,
        "a process was replaced": watch.workers_changed(),
        "it failed": any(status == "cut" or status.startswith("5") for status in statuses),
    }
    faults = [name for name, broken in checks.items() if broken] + watch.faults[:1]
    memory = " | ".join(f"{peak[place]:+.0f}, {later[place]:+.0f}" for place in (0, 1))
    cells = f"{', '.join(statuses)} in {took:.1f} s | {gap:.2f} | {health:.2f} | {memory} | {'; '.join(faults)}"
    print(f"| {heavy.name} | {scale:g} | {cells} |", flush=True)
    return not faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="requests whose names have one of these words")
    parser.add_argument("--scale", nargs="+", type=float, default=[1, 0.1], help="of each request's full size")
    parser.add_argument("--seconds", type=float, default=10, help="until the heavy client hangs up")
    parser.add_argument("--cap-mb", type=int, default=2000, help="on each process's data (ulimit -d)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "baton.toml")).write_text(CONFIG)
        with running("serve", "--config", config, ulimit=[f"-d {options.cap_mb * 1000}"]) as server:
            watch = Watch(server)
            with watch.watching():
                server.wait_until(lambda: len(watch.tokens) > 80)
            ordinary = statistics.median(watch.gaps)
            allowed = max(0.5, 30 * ordinary)
            print(f"An ordinary gap is {1000 * ordinary:.1f} ms, so the longest allowed is {allowed:.2f} s.\n")
            print(
                "| request | size | answer | longest gap, s | /health, s | API MB: peak, later | engines' MB | fault |"
            )
            print("|---" * 8 + "|")
            chosen = [heavy for heavy in HEAVY if any(word in heavy.name for word in options.only)]
            kept = [
                measure(server, watch, h, scale, options.seconds, allowed) for h in chosen for scale in options.scale
            ]
            print(server.log.rpartition("curl ")[2].partition("\n")[2], end="", file=sys.stderr)
    sys.exit(not all(kept))


if __name__ == "__main__":
    main()
