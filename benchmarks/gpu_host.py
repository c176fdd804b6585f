"""What the host spends on one step of a GPU engine, measured with a device that does nothing.

    python -m benchmarks.gpu_host [--streams 256] [--tokens 1000]

The engine and the torch backend are the real ones. Graphs and kernels return at once, and no reply crosses a socket.
Times are the step thread's processor time.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

from baton.backends.torch import TorchBackend
from baton.backends.torch.executor import TorchExecutor
from baton.engine.config import EngineConfig
from baton.engine.control import Control
from baton.engine.engine import EngineCore
from baton.engine.pace import Costs
from baton.request.commands import Generate, Reply
from baton.request.generation import Request, Sampling
from baton.wire import Codec
from tests.support.models import TOKENS, tiny_llama

STEPS = 200
COSTS_8B = Costs(attend=9.4e-5, read=5.6e-5, output=0.075)  # they decide whether the scheduler looks for drafts
SAMPLINGS = {
    "greedy": Sampling(temperature=0),
    "top-k and top-p": Sampling(top_k=40, top_p=0.95),
    "with penalties": Sampling(top_k=40, top_p=0.95, repetition_penalty=1.1, frequency_penalty=0.1),
}


class IdleKernels:
    def __init__(self) -> None:
        self._tokens = torch.randint(3, TOKENS, (1 << 16,))

    def choose(self, logits, table, chosen, weights) -> None:
        start = random.randrange(len(self._tokens) - len(chosen))
        chosen.copy_(self._tokens[start : start + len(chosen)])

    def __getattr__(self, name):
        return lambda *_, **__: None


class IdleBackend(TorchBackend):
    step_tokens = 2048

    def __init__(self) -> None:
        super().__init__(device="cpu", threads=1)
        self.kernels, self.seconds = IdleKernels(), 0.0  # of the last step

    def executor(self, network, cache, tokens) -> TorchExecutor:
        def record(run):
            result = run()
            return lambda: result

        def timed(*arguments):
            start = time.thread_time()
            outcomes = run(*arguments)
            self.seconds = time.thread_time() - start
            return outcomes

        executor = super().executor(network, cache, tokens)
        executor.prepare(record)
        run, executor.run = executor.run, timed
        return executor


def measure(sampling: Sampling, streams: int, tokens: int) -> tuple[float, float]:
    """Median seconds a step in the backend, and in all."""
    backend, longest, codec, times = IdleBackend(), 2 * tokens + 2 * STEPS, Codec(list[Reply]), []
    config = EngineConfig(model=tiny_llama(), max_running=streams, kv_tokens=streams * longest)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("baton.engine.engine.create_backend", lambda *_: backend),
        closing(EngineCore(config, Path(folder), lambda: None)) as engine,
    ):
        engine.scheduler.rules = replace(engine.scheduler.rules, costs=COSTS_8B)
        control, replies = Control(engine), engine.jobs.replies
        for index in range(streams):
            prompt = random.choices(range(3, TOKENS), k=tokens)
            settings = {"max_tokens": longest - tokens, "sampling": sampling, "ignore_eos": True}
            control.obey(b"", Generate(Request(id=f"{index}-0", prompt=prompt, **settings)))
        while len(times) < STEPS:
            computed, start = engine.scheduler.computed_tokens, time.thread_time()
            control.poll(thorough=False)
            assert control.step()
            codec.encode(replies.pop(b"", []))
            if engine.scheduler.computed_tokens - computed == streams == len(engine.scheduler.running):
                times.append((backend.seconds, time.thread_time() - start))
    return tuple(map(statistics.median, zip(*times, strict=True)))


def results(_device: str) -> Iterator[dict]:
    """As a stage of `make gpu-check`."""
    inner, whole = measure(SAMPLINGS["with penalties"], 256, 1000)
    yield {"name": "256 streams with penalties", "backend_ms": inner * 1e3, "in_all_ms": whole * 1e3}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--tokens", type=int, default=1000, help="of each prompt, up to 1,800")
    options = parser.parse_args()
    print(f"{'ms a step':18}{'streams':>8}{'backend':>9}{'engine':>8}{'in all':>8}")
    for name, sampling in SAMPLINGS.items():
        for streams in options.streams:
            inner, whole = (seconds * 1e3 for seconds in measure(sampling, streams, options.tokens))
            print(f"{name:18}{streams:8}{inner:9.2f}{whole - inner:8.2f}{whole:8.2f}", flush=True)
