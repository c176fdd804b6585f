"""How long `baton serve` takes to become healthy with an empty weight cache and with a filled one,
and the memory of its processes then.

python -m benchmarks.startup [MODEL FLAG...]
"""

import os
import sys
import tempfile
import time

import psutil
from huggingface_hub.constants import HF_HUB_CACHE

from tests.support.servers import running

arguments = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct", "--quantize", "int8"]
with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be in memory
    os.environ |= {"XDG_CACHE_HOME": os.path.realpath(folder), "HF_HUB_CACHE": HF_HUB_CACHE}
    for number in (1, 2, 3):
        start = time.perf_counter()
        with running("serve", *arguments) as server:
            seconds = time.perf_counter() - start
            processes = {"parent": psutil.Process(server.process.pid), **server.workers()}
            megabytes = {name: round(process.memory_info().rss / 1e6) for name, process in processes.items()}
        print(f"start {number}: healthy after {seconds:.1f} s, with {sum(megabytes.values())} MB resident: {megabytes}")
