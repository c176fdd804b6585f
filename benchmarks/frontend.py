"""What the API worker costs: its CPU time a token, and how long a huge prompt holds up a running stream.

python -m benchmarks.frontend [MODEL [QUANTIZE]]
"""

import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.models import SMOLLM
from tests.support.servers import Server, running


def stream(server: Server, tokens: int, **fields: object) -> list[float]:
    """The times at which the events came."""
    body = {"messages": [{"role": "user", "content": "Tell me a long story."}], "stream": True, "ignore_eos": True}
    with server.open("/v1/chat/completions", body | {"max_tokens": tokens, **fields}) as response:
        assert response.status == 200, response.read()
        return [time.perf_counter() for line in response if line.startswith(b"data:")]


def cost(server: Server, label: str, clients: int, tokens: int, **fields: object) -> None:
    worker = server.workers()["api-0"]
    cpu, start = sum(worker.cpu_times()[:2]), time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda seed: stream(server, tokens, seed=seed, **fields), range(clients)))
    cpu, wall = sum(worker.cpu_times()[:2]) - cpu, time.perf_counter() - start
    print(f"{label:<34}{1e6 * cpu / (clients * tokens):6.0f} us a token, {cpu / wall:5.1%} of the wall time")


def pause(server: Server) -> None:
    with ThreadPoolExecutor(1) as pool:
        running_stream = pool.submit(stream, server, 400)
        server.wait_until(lambda: server.metric("baton_requests_running"))
        start = time.perf_counter()
        _, reply = server.call("/tokenize", {"prompt": "A long book, of many words. " * 35_000})
        took = time.perf_counter() - start
        gap = max(later - earlier for earlier, later in itertools.pairwise(running_stream.result()))
    print(f"tokenizing {reply['count']} tokens took {1e3 * took:.0f} ms; a stream's longest gap was {1e3 * gap:.0f} ms")


if __name__ == "__main__":
    model = sys.argv[1] if sys.argv[1:] else SMOLLM
    quantize = sys.argv[2] if sys.argv[2:] else "int8"
    with running("serve", model, "--quantize", quantize, "--log-level", "error") as server:
        stream(server, 16)
        cost(server, "1 stream", 1, 800)
        cost(server, "16 streams", 16, 128)
        cost(server, "1 stream, 4 stops, top_logprobs 5", 1, 400, stop=list("@#$^"), logprobs=True, top_logprobs=5)
        pause(server)
