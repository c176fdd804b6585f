"""Time and peak memory of loading a model on the CPU backend. Linux only.

    python benchmarks/loading.py MODEL [none|int8|int4]

Counts anonymous memory, and so not mapped file pages. The bound is 1.3 times the final weights plus the largest tensor.
"""

import math
import re
import sys
import threading
import time
from pathlib import Path

from baton.backends import create_backend
from baton.checkpoints import open_checkpoint
from baton.models import load_network


def anonymous_megabytes() -> float:
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def main(model: str, quantize: str = "none") -> None:
    backend, checkpoint = create_backend("cpu", quantize), open_checkpoint(model)
    sizes = (sum(array.nbytes for array in stored.raw()) for stored in checkpoint.tensors.values())
    largest, before = max(sizes) / 1e6, anonymous_megabytes()
    peak, done = -math.inf, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, anonymous_megabytes() - before)

    sys.setswitchinterval(0.0005)
    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    network = load_network(checkpoint, backend)
    seconds, final = time.perf_counter() - start, anonymous_megabytes() - before
    done.set()
    print(
        f"{len(network.cache_shape.layers)} layers in {seconds:.2f} s: "
        f"final {final:.0f} MB, peak {max(peak, final):.0f} MB, bound {1.3 * final + largest:.0f} MB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
