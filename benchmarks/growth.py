"""How throughput and memory change with more clients, longer prompts and time.

python -m benchmarks.growth [clients] [prompt] [soak] [--minutes 10]
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.workloads import Workload, tokens_per_second
from tests.support.models import SMOLLM
from tests.support.servers import Server, running

SERVE = ("serve", SMOLLM, "--quantize", "int8")


def megabytes(server: Server) -> dict[str, float]:
    return {name: round(process.memory_info().rss / 1e6, 1) for name, process in server.workers().items()}


def clients(_: float) -> None:
    with running(*SERVE) as server:
        for count in (16, 160, 16):
            rate = tokens_per_second(server, Workload(count, count, 32, 48))
            print(f"{count} clients: {rate:.0f} tokens/s", flush=True)


def prompt(_: float) -> None:
    for length in (800, 8000):
        with running(*SERVE) as server:
            status, reply = server.call("/v1/completions", {"prompt": list(range(length)), "max_tokens": 1})
            assert status == 200, reply
            print(f"after a prompt of {length} tokens, MB: {megabytes(server)}", flush=True)


def soak(minutes: float) -> None:
    """Whole, streamed, guided and abandoned replies. The pool is small, so that it is full within the first minute."""
    end = time.monotonic() + 60 * minutes

    def client(seed: int) -> int:
        rng, sent = random.Random(seed), 0
        while time.monotonic() < end:
            sent += 1
            body = {"prompt": rng.choices(range(49152), k=rng.randrange(8, 200)), "max_tokens": rng.randrange(1, 32)}
            body |= {"stream": rng.random() < 0.7, "n": rng.choice([1, 1, 2]), "logprobs": rng.choice([None, 3])}
            if rng.random() < 0.2:
                body["guided_regex"] = f"[a-z]{{{rng.randrange(1, 9)}}} [0-9]+"
            with server.open("/v1/completions", body) as reply:
                assert reply.status == 200, reply.read()
                reply.read(rng.choice([None, None, None, 100]))
        return sent

    with running(*SERVE, "--kv-tokens", 4096) as server, ThreadPoolExecutor(8) as threads:
        counts = threads.map(client, range(8))
        for tenth in range(1, 11):
            time.sleep(6 * minutes)
            print(f"minute {tenth * minutes / 10:g}, MB: {megabytes(server)}", flush=True)
        print(f"{sum(counts)} requests")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (clients, prompt, soak)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--minutes", type=float, default=10)
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args.minutes)
