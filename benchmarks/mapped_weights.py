"""One stream's speed with weights mapped from the weight cache, beside the same weights on huge pages. Linux only.

python benchmarks/mapped_weights.py MODEL [none|int8|int4]
"""

import re
import statistics
import sys
import time
from pathlib import Path

from baton.backends import create_backend
from baton.backends.step import Span
from baton.checkpoints import open_checkpoint
from baton.engine.model import Weights


def main(model: str, quantize: str = "none") -> None:
    backend, checkpoint = create_backend("cpu", quantize), open_checkpoint(model)
    executors = {}
    for name, cached in {"anonymous": False, "mapped": True}.items():
        start = time.perf_counter()
        network = Weights.load(checkpoint, backend, cached=cached).network
        print(f"{name}: loaded in {time.perf_counter() - start:.2f} s")
        executors[name] = backend.executor(network, backend.cache(network.cache_shape, 1, 1), 1)
    seconds: dict[str, list[float]] = {name: [] for name in executors}
    for _ in range(25):  # in turn, so that both meet the same neighbours
        for name, executor in executors.items():
            start = time.perf_counter()
            executor.logits([Span([1], 0, [0], 1, state=0)])
            seconds[name].append(time.perf_counter() - start)
    print({name: f"{1 / statistics.median(times):.1f} tokens/s" for name, times in seconds.items()})
    memory = Path("/proc/self/smaps_rollup").read_text()
    print({name: f"{int(size) // 1000} MB" for name, size in re.findall(r"(AnonHuge\w+|FilePmd\w+): +(\d+)", memory)})


if __name__ == "__main__":
    main(*sys.argv[1:])
