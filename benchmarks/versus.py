"""Baton and llama.cpp's server in turn, over HTTP, on six workloads. Prints the median ratio of each.

    python -m benchmarks.versus LLAMA_SERVER FILE.gguf [--model M --quantize Q] [--rounds N] [--only WORKLOAD ...]

Both serve the file, unless --model names Baton's. They speculate only in `copy`: a reply to a random prompt may loop,
which would flatter a drafter.
"""

import argparse
import contextlib
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from baton.backends.host import usable_threads
from benchmarks.workloads import WORKLOADS, tokens_per_second
from tests.support.servers import Server, free_port, running, wait_for

_ONE_SLOT = ["-np", "1", "-c", "6144"]  # with several, it computes a shared prefix once for each
_BEST_SETTINGS = {
    "chat": ["-fa", "on", "-np", "16", "-c", "8192", "--no-kv-unified"],
    "deep": ["-fa", "off", *_ONE_SLOT],
    "copy": ["-fa", "on", *_ONE_SLOT, "--spec-type", "ngram-simple"],
}


@contextlib.contextmanager
def llama_cpp(program: str, gguf: str, workload: str) -> Iterator[Server]:
    port, settings = free_port(), _BEST_SETTINGS.get(workload, ["-fa", "on", *_ONE_SLOT])
    command = [program, "-m", gguf, "--port", str(port), "-t", str(usable_threads()), *settings]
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
    parser.add_argument("--model")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    args = parser.parse_args()
    for name in args.only:
        pairs, flags = [], ["--quantize", args.quantize, "--speculate", "auto" if name == "copy" else "off"]
        for _ in range(args.rounds):
            with running("serve", args.model or args.gguf, *flags) as server:
                ours = tokens_per_second(server, WORKLOADS[name])
            with llama_cpp(args.llama_server, args.gguf, name) as server:
                pairs.append((round(ours, 1), round(tokens_per_second(server, WORKLOADS[name]), 1)))
        ratio = statistics.median(ours / theirs for ours, theirs in pairs)
        print(f"{name}: {ratio:.2f}x; tokens/s of Baton and llama.cpp: {pairs}", flush=True)


if __name__ == "__main__":
    main()
