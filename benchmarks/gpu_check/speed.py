"""Whole steps of the 8B shape, sampling included: their speed, and where their time goes."""

import statistics
import time
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import profiler

from baton.backends.base import Executor
from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.step import Draw, Span, Step
from baton.request.generation import Sampling
from benchmarks.gpu_check.model import ModelShape, open_device, pages_of, random_network
from tests.support.logits import random_tokens

SAMPLED = Sampling(top_k=40, top_p=0.95)
OTHER_SAMPLINGS = {
    "greedy": Sampling(temperature=0),
    "top-p alone": Sampling(top_p=0.95),
    "with penalties": Sampling(top_k=40, top_p=0.95, repetition_penalty=1.1, frequency_penalty=0.1),
}
PROFILED_KERNELS = 10


class Loads:
    """The model, over a cache of random keys and values that is as large as the loads need and the device allows."""

    def __init__(self, device: str, quantize: str = "none") -> None:
        self.backend, self.shape = backend, shape = open_device(device, quantize)
        network = random_network(backend, shape, shape.layers)
        room = backend.kv_bytes_available() // (network.cache_shape.token_bytes * PAGE_TOKENS)
        self._pages = min(max(shape.streams) * len(pages_of(shape.long)), room)
        cache = backend.cache(network.cache_shape, self._pages)
        for layer in cache.layers:
            layer.normal_()
        self.executor = backend.executor(network, cache, shape.vocab)

    def steps(self) -> dict[str, Step]:
        """Where the streams do not fit, there are fewer."""
        shape, steps = self.shape, {}
        for context in (shape.short, shape.long):
            for streams in shape.streams:
                if spans := self._decoding(streams, context, SAMPLED):
                    steps[f"decode, {len(spans)} x {context} tokens"] = Step(spans)
        for name, sampling in OTHER_SAMPLINGS.items():
            spans = self._decoding(max(shape.streams), shape.short, sampling)
            steps[f"decode, {len(spans)} x {shape.short} tokens, {name}"] = Step(spans)
        for end in (shape.short, shape.long):
            if len(pages := pages_of(end)) <= self._pages:
                tokens = random_tokens(min(end, self.backend.step_tokens), shape.vocab)
                span = Span(tokens, end - len(tokens), pages, 1, [Draw(SAMPLED, 0, end)])
                steps[f"prompt, {len(tokens)} tokens up to {end}"] = Step([span])
        return steps

    def _decoding(self, streams: int, context: int, sampling: Sampling) -> list[Span]:
        size, text = len(pages_of(context)), random_tokens(context, self.shape.vocab)
        draws = [[Draw(sampling, index, context, text)] for index in range(min(streams, self._pages // size))]
        tables = [array("i", pages_of(context, n * size)) for n in range(len(draws))]  # as an engine keeps them
        return [Span([n], context - 1, tables[n], 1, one, sequence=n) for n, one in enumerate(draws)]


def measure(device: str, quantize: str = "none") -> Iterator[dict]:
    bandwidth, flops = _limits(*open_device(device))
    yield {"name": "the device's limits", "copy_gb_per_s": bandwidth / 1e9, "torch_matmul_tflops": flops / 1e12}
    loads = Loads(device, quantize)
    shape, bits = loads.shape, {"none": 16, "int8": 8, "int4": 4}[quantize]
    head = shape.vocab * shape.width
    for name, step in loads.steps().items():
        alone = seconds(partial(loads.executor.run, step), shape.repeats, loads.backend.device)
        took = _queued_seconds(loads.executor, step, shape.repeats)
        tokens = sum(len(span.tokens) for span in step.spans)
        stored = sum(span.start + len(span.tokens) for span in step.spans)
        seen = sum(len(span.tokens) * (span.start + (len(span.tokens) + 1) / 2) for span in step.spans)
        # Scales count as overhead.
        moved = (shape.layer_weights * bits + head * max(bits, 8)) / 8 + stored * shape.layers * shape.kv_width * 4
        products = tokens * shape.layer_weights + 2 * seen * shape.layers * shape.width + len(step.spans) * head
        shares = {"of_bandwidth": moved / took / bandwidth, "of_arithmetic": 2 * products / took / flops}
        times = {"ms": took * 1e3, "ms_unqueued": alone * 1e3}
        yield {"name": name, **times, "tokens_per_s": round(tokens / took), **shares}


def profile(device: str) -> Iterator[dict]:
    """A rehearsal has no kernels, and lists PyTorch's operations."""
    loads = Loads(device)
    on_gpu = loads.backend.on_gpu
    activity = profiler.ProfilerActivity.CUDA if on_gpu else profiler.ProfilerActivity.CPU
    for name, step in list(loads.steps().items())[: None if on_gpu else 1]:
        loads.executor.run(step)
        with profiler.profile(activities=[activity]) as recorded:
            loads.executor.run(step)
        events = recorded.key_averages()
        spent = [(each.self_device_time_total if on_gpu else each.self_cpu_time_total, each) for each in events]
        spent.sort(key=lambda pair: -pair[0])
        kernels = [(each.key[:40], each.count, round(micros)) for micros, each in spent[:PROFILED_KERNELS] if micros]
        yield {"name": name, "ok": bool(kernels), "kernel_calls_microseconds": kernels}


def seconds(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _queued_seconds(executor: Executor, step: Step, repeats: int) -> float:
    """From one step's end to the next's, when each is launched before the last has ended, as in an engine."""
    ends, last = [], executor.launch(step)
    last.serve()
    for _ in range(repeats + 1):
        launched = executor.launch(step)
        last.wait()
        ends.append(time.perf_counter())
        (last := launched).serve()
    last.wait()
    return statistics.median(after - before for before, after in pairwise(ends))


def _limits(backend, shape: ModelShape) -> tuple[float, float]:
    """Bytes that a copy reads and writes in a second, and what PyTorch's own matmul reaches in bfloat16."""
    square = torch.randn(2 * shape.width, 2 * shape.width, device=backend.device, dtype=torch.bfloat16)
    large = square.repeat(8, 1)
    copying, multiplying = (seconds(run, 10, backend.device) for run in (large.clone, lambda: square @ square))
    return 2 * large.nbytes / copying, 2 * len(square) ** 3 / multiplying
