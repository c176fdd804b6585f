"""How long `baton serve` takes to become healthy, and the memory of its processes then.

python -m benchmarks.startup [MODEL FLAG...]
"""

import statistics
import sys
import time

import psutil

from tests.support.servers import running

arguments = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct", "--quantize", "int8"]
seconds = []
for _ in range(3):
    start = time.perf_counter()
    with running("serve", *arguments) as server:
        seconds.append(time.perf_counter() - start)
        processes = {"parent": psutil.Process(server.process.pid), **server.workers()}
        megabytes = {name: round(process.memory_info().rss / 1e6) for name, process in processes.items()}
print(f"healthy after {statistics.median(seconds):.1f} s, with {sum(megabytes.values())} MB resident: {megabytes}")
