"""What the host spends on one step of a GPU engine, measured with a device that does nothing.

    python -m benchmarks.gpu_host [--streams 256] [--tokens 1000]

The engine and the torch backend are the real ones. Graphs and kernels return at once, and no reply crosses a socket.
Times are the step thread's processor time. In a second run the device's queue takes `--step-ms` for each step, and the
last two columns say how long it stands idle between steps: as the engine is, and if it did not plan ahead.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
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
    """Its device's queue is a clock: a graph's replay takes `step_seconds`, from when the last one has ended."""

    step_tokens = 2048

    def __init__(self, step_seconds: float, queues: bool) -> None:
        super().__init__(device="cpu", threads=1)
        self.kernels, self._step_seconds, self._queues = IdleKernels(), step_seconds, queues
        self.busy_until = self.idle_seconds = self.host_seconds = 0.0

    def executor(self, network, cache, tokens) -> TorchExecutor:
        def launch(*arguments):
            launched = self._timed(TorchExecutor.launch, executor, *arguments)
            return SimpleNamespace(serve=partial(self._timed, serve, launched), wait=partial(wait, launched))

        def serve(launched):
            launched.serve()
            launched.ends_at = self.busy_until

        def wait(launched):
            if (left := launched.ends_at - time.perf_counter()) > 0:
                time.sleep(left)
            return self._timed(launched.wait)

        executor = super().executor(network, cache, tokens)
        executor.prepare(lambda run: partial(self._replay, run()))
        executor.launch, executor.queues = launch, self._queues
        return executor

    def _replay(self, result: torch.Tensor) -> torch.Tensor:
        begins = max(time.perf_counter(), self.busy_until)
        self.idle_seconds += begins - self.busy_until
        self.busy_until = begins + self._step_seconds
        return result

    def _timed(self, function, *arguments):
        start, result = time.thread_time(), function(*arguments)
        self.host_seconds += time.thread_time() - start
        return result


class StepTimes(NamedTuple):
    """Milliseconds a step. The host's are medians, and the device's is a mean."""

    backend: float
    in_all: float
    device_idle: float


def measure(sampling: Sampling, streams: int, tokens: int, step_ms: float = 0.0, queues: bool = True) -> StepTimes:
    backend, longest, codec, times = IdleBackend(step_ms / 1e3, queues), 2 * tokens + 2 * STEPS, Codec(list[Reply]), []
    config = EngineConfig(model=tiny_llama(), max_running=streams, kv_tokens=max(streams * longest, 4096))
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("baton.engine.engine.create_backend", lambda *_: backend),
        closing(EngineCore(config, Path(folder), lambda: None)) as engine,
    ):
        engine.scheduler.rules = replace(engine.scheduler.rules, costs=COSTS_8B)
        gc.freeze()  # as an engine's process does
        control, replies = Control(engine), engine.jobs.replies
        for index in range(streams):
            prompt = random.choices(range(3, TOKENS), k=tokens)
            settings = {"max_tokens": longest - tokens, "sampling": sampling, "ignore_eos": True}
            control.obey(b"", Generate(Request(id=f"{index}-0", prompt=prompt, **settings)))
        while len(times) <= STEPS:
            backend.idle_seconds = backend.host_seconds = 0.0
            computed, start = engine.scheduler.computed_tokens, time.thread_time()
            control.poll(thorough=False)
            assert control.step()
            codec.encode(replies.pop(b"", []))
            if engine.scheduler.computed_tokens - computed == streams == len(engine.scheduler.running):
                times.append((backend.host_seconds, time.thread_time() - start, backend.idle_seconds))
    gc.unfreeze()
    inner, whole, idle = zip(*times[1:], strict=True)  # before the first, the prompts ran without graphs
    return StepTimes(statistics.median(inner) * 1e3, statistics.median(whole) * 1e3, statistics.mean(idle) * 1e3)


def results(_device: str) -> Iterator[dict]:
    """As a stage of `make gpu-check`."""
    times = measure(SAMPLINGS["with penalties"], 256, 1000)
    yield {"name": "256 streams with penalties", "backend_ms": times.backend, "in_all_ms": times.in_all}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--tokens", type=int, default=1000, help="of each prompt, up to 1,800")
    parser.add_argument("--step-ms", type=float, default=5.0)
    options = parser.parse_args()
    print(f"{'ms a step':18}{'streams':>8}{'backend':>9}{'engine':>8}{'in all':>8}{'idle':>8}{'unplanned':>11}")
    for name, sampling in SAMPLINGS.items():
        for streams in options.streams:
            inner, whole, _ = measure(sampling, streams, options.tokens)
            idle = [measure(sampling, streams, options.tokens, options.step_ms, each)[2] for each in (True, False)]
            print(f"{name:18}{streams:8}{inner:9.2f}{whole - inner:8.2f}{whole:8.2f}{idle[0]:8.2f}{idle[1]:11.2f}")
