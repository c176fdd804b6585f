"""Baton and llama.cpp's server in turn, over HTTP, on four workloads. Prints the median ratio of each.

python -m benchmarks.versus LLAMA_SERVER FILE.gguf [--model M] [--quantize Q] [--rounds N] [--only WORKLOAD ...]
"""

import argparse
import contextlib
import json
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from baton.backends.host import usable_threads
from tests.support.models import SMOLLM
from tests.support.servers import Server, free_port, run_baton, running, wait_for


class Workload(NamedTuple):
    concurrency: int
    requests: int
    prompt_tokens: int
    shared_tokens: int
    max_tokens: int


WORKLOADS = {
    "solo": Workload(1, 2, 32, 0, 128),
    "chat": Workload(16, 16, 128, 0, 96),
    "long": Workload(1, 1, 2048, 0, 1),
    "agents": Workload(8, 16, 1056, 1024, 32),
}


def bench(server: Server, load: Workload) -> Any:
    """The report of `baton bench`."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in load._asdict().items()]
    result = run_baton("bench", server.url, *flags, "--temperature=0.7", "--warmup=0", "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def tokens_per_second(server: Server, load: Workload) -> float:
    bench(server, Workload(2, 2, 16, 0, 4))
    return float(bench(server, load)["output_tokens_per_second" if load.max_tokens > 1 else "prompt_tokens_per_second"])


@contextlib.contextmanager
def llama_cpp(program: str, gguf: str, workload: str) -> Iterator[Server]:
    """With the slots that suit it best: with several, it computes a shared prefix once for each."""
    slots = ["-np", "16", "-c", "8192", "--no-kv-unified"] if workload == "chat" else ["-np", "1", "-c", "4096"]
    port = free_port()
    command = [program, "-m", gguf, "--port", str(port), "-t", str(usable_threads()), "-fa", "on", *slots]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(port, process, Path("/dev/null"))
            wait_for(server.healthy, what="llama.cpp")
            yield server
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_server")
    parser.add_argument("gguf")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--quantize", default="int8")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    args = parser.parse_args()
    for name in args.only:
        pairs = []
        for _ in range(args.rounds):
            with running("serve", args.model, "--quantize", args.quantize) as server:
                ours = tokens_per_second(server, WORKLOADS[name])
            with llama_cpp(args.llama_server, args.gguf, name) as server:
                pairs.append((ours, tokens_per_second(server, WORKLOADS[name])))
        ratio = statistics.median(ours / theirs for ours, theirs in pairs)
        print(f"{name}: {ratio:.2f}x; tokens/s of Baton and llama.cpp: {pairs}", flush=True)


if __name__ == "__main__":
    main()
