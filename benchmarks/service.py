"""`baton run` beside LitServe: items a second on one stream, and the time of a one-item request.

    python -m benchmarks.service [--peer-python PYTHON]    # an interpreter that has litserve

Both stream the numbers 0 to n - 1 as lines of JSON, from one worker, with request logs off.
"""

import argparse
import contextlib
import http.client
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.support.servers import Server, free_port, running

COUNTER = Path(__file__).parents[1] / "examples" / "counter.py"


@contextlib.contextmanager
def litserve(python, fast_queue):
    port, script = free_port(), Path(__file__).with_name("service_litserve.py")
    command = [python, "-P", script, str(port), *["--fast-queue"] * fast_queue]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        server = Server(port, process, Path(os.devnull))
        server.wait_until(server.healthy)
        yield server
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def timed_request(connection, items):
    start = time.perf_counter()
    connection.request("POST", "/predict", json.dumps({"n": items}).encode(), {"content-type": "application/json"})
    body = connection.getresponse().read()
    seconds = time.perf_counter() - start
    assert list(map(int, body.split())) == list(range(items))
    return seconds


def measure(server, items, requests):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        timed_request(connection, 100)
        rate = statistics.median(items / timed_request(connection, items) for _ in range(3))
        return rate, 1000 * statistics.median(timed_request(connection, 1) for _ in range(requests))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--requests", type=int, default=500)
    options = parser.parse_args()
    baton = ("run", f"{COUNTER}:Counter", "--log-level", "warning", "--transport")
    servers = {
        "LitServe": litserve(options.peer_python, fast_queue=False),
        "LitServe, fast_queue": litserve(options.peer_python, fast_queue=True),
        "Baton, zmq": running(*baton, "zmq"),
        "Baton, queue": running(*baton, "queue"),
    }
    results = {}
    for name, starting in servers.items():
        with starting as server:
            results[name] = rate, milliseconds = measure(server, options.items, options.requests)
        print(f"{name:<22}{rate:>10,.0f} items/s{milliseconds:>8.2f} ms for one item", flush=True)
    rates, times = zip(results["LitServe"], results["LitServe, fast_queue"], strict=True)
    rate, milliseconds = results["Baton, zmq"]
    print(f"Against LitServe's best: {rate / max(rates):.0f}x the items, {milliseconds / min(times):.2f}x the time")


if __name__ == "__main__":
    main()
