"""Rows a second of `baton batch`, beside a plain HTTP client with as many requests at once; and its peak memory.

python -m benchmarks.batch speed [ROWS]     SmolLM2 at int8, each way from the command's start to its last row
python -m benchmarks.batch memory           a tiny model, on files of two sizes
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.models import SMOLLM, tiny_llama
from tests.support.servers import BATON, running

ROUNDS = 5
ENGINE = ["--quantize", "int8", "--kv-tokens", "16384"]
WORDS = "river stone market winter engine garden letter window orange silver doctor island".split()  # noqa: SIM905


def bodies(count: int, words: int, tokens: int):
    draw = random.Random(0)
    for seed in range(count):
        yield {"prompt": " ".join(draw.choices(WORDS, k=words)), "seed": seed, "max_tokens": tokens, "ignore_eos": True}


def run_batch(rows, *flags: str) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in"), Path(folder, "out")
        with source.open("w") as file:
            for number, body in enumerate(rows):
                print(json.dumps({"custom_id": number, "url": "/v1/completions", "body": body}), file=file)
        start = time.perf_counter()
        process = subprocess.Popen([*BATON, "batch", source, out, *flags], stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        with out.open() as file:
            assert status == 0 and sum(json.loads(line)["error"] is None for line in file) == number + 1
    return seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def speed(count: int) -> None:
    def plain_client(server) -> None:
        with ThreadPoolExecutor(128) as pool:
            assert {status for status, _ in pool.map(lambda body: server.call("/v1/completions", body), rows)} == {200}

    def served(client) -> float:
        start = time.perf_counter()
        with running("serve", SMOLLM, *ENGINE, "--log-level", "error") as server:
            client(server)
            return time.perf_counter() - start

    rows = list(bodies(count, words=16, tokens=8))
    run_batch(rows[:1], "--model", SMOLLM, *ENGINE)  # fills the weight cache
    ways = {
        "baton batch --model": lambda: run_batch(rows, "--model", SMOLLM, *ENGINE)[0],
        "baton serve and baton batch --url": lambda: served(lambda server: run_batch(rows, "--url", server.url)),
        "baton serve and a plain client": lambda: served(plain_client),
    }
    rounds = [[round(count / way(), 1) for way in ways.values()] for _ in range(ROUNDS)]
    for name, rates in zip(ways, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(rates)} rows a second, the median of {rates}")


def memory() -> None:
    for count in (2_000, 20_000):
        _, megabytes = run_batch(bodies(count, words=16, tokens=1), "--model", tiny_llama(), "--kv-tokens", "16384")
        print(f"{count} rows: {megabytes:.0f} MB at the peak", flush=True)


if __name__ == "__main__":
    memory() if sys.argv[1:] == ["memory"] else speed(int(sys.argv[2]) if sys.argv[2:] else 256)
