"""What the step loop costs beside the kernels, as the queue, the batch and the sequences grow.

python benchmarks/engine_loop.py [MODEL]

The real loop runs on a thread, behind its real socket. "Between" is all that passes from the end of one call of the
backend to the start of the next: commit, replies, sockets, plan.
"""

import itertools
import random
import statistics
import sys
import tempfile
import threading
import time

from baton.backends.base import Executor
from baton.engine.config import EngineConfig
from baton.engine.process import run_engine
from baton.engine.runner import Runner
from baton.request.commands import Cancel, Generate, GetInfo, Reply
from baton.request.events import Tokens
from baton.request.generation import Request, Sampling
from baton.wire import Connection, create_transport
from baton.workers import Context

calls: list[tuple[float, float, int]] = []  # start, end, tokens
ids = map(str, itertools.count())


class TimedExecutor(Executor):
    def __init__(self, executor) -> None:
        self.executor = executor

    def run(self, step, progress):
        start = time.perf_counter()
        outcomes = self.executor.run(step, progress)
        calls.append((start, time.perf_counter(), sum(len(span.tokens) for span in step.spans)))
        return outcomes


def use_timed(runner: Runner, network, use=Runner.use) -> None:
    use(runner, network)
    runner.executor = TimedExecutor(runner.executor)


def submit(engine: Connection, count: int, prompt: int, output: int) -> list[str]:
    sampling, requests = Sampling(temperature=0.7, top_k=40, top_p=0.95), []
    for id in itertools.islice(ids, count):
        tokens = [random.randrange(3, 400) for _ in range(prompt)]
        requests.append(Request(id=id, prompt=tokens, max_tokens=output, sampling=sampling, ignore_eos=True))
    engine.send([Generate(request) for request in requests])
    return [request.id for request in requests]


def wait_for(engine: Connection, awaited: list[str]) -> None:
    """Reads seldom, to keep off the cores and the GIL."""
    left = set(awaited)
    while left:
        time.sleep(0.2)
        while replies := engine.receive(0):
            left -= {reply.id for reply in replies if isinstance(reply, Tokens) and reply.finish}


def measure(engine: Connection, label: str, clients: int, prompt: int, output: int, waiting: int = 0) -> None:
    calls.clear()
    awaited = submit(engine, clients, prompt, output)
    queued = submit(engine, waiting, 32, 1)
    wait_for(engine, awaited)
    timed = calls[:]
    engine.send([Cancel(id) for id in queued])
    usual = statistics.mode(call[2] for call in timed)  # on a slow machine, replies take turns
    label += "" if usual == clients else f", {usual} a step"
    last = max(index for index, call in enumerate(timed) if call[2] == usual) if not waiting else output - 1
    decoding = [(call, after) for call, after in itertools.pairwise(timed[: last + 1]) if call[2] == usual]
    kernels = statistics.median(call[1] - call[0] for call, _ in decoding)
    between = statistics.median(after[0] - call[1] for call, after in decoding)
    rate = clients * output / (timed[last if waiting else -1][1] - timed[0][0])
    share = between / (kernels + between)
    print(f"{label:28} {kernels * 1e3:9.2f} {between * 1e3:10.3f} {share:6.1%} {rate:9.0f}", flush=True)


def measure_delay(engine: Connection, prompt: int) -> None:
    stream = submit(engine, 1, 32, 1000)
    time.sleep(0.3)
    calls.clear()
    wait_for(engine, submit(engine, 1, prompt, 1))
    gaps = [after[1] - call[1] for call, after in itertools.pairwise(calls[:])]
    print(f"longest gap in a stream while a prompt of {prompt} tokens is computed: {max(gaps) * 1e3:.0f} ms")
    engine.send([Cancel(stream[0])])


def with_engine(work, **settings) -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with tempfile.TemporaryDirectory() as folder:
        context = Context("engine", f"ipc://{folder}/engine")
        config = EngineConfig(model=model, quantize="int8", speculate="off", **settings)
        thread = threading.Thread(target=run_engine, args=(config, context))
        thread.start()
        try:
            with create_transport().connect(context.address, Reply, timeout=120) as engine:
                engine.send([GetInfo("")])
                engine.receive()
                work(engine)
        finally:
            context.stop()
            thread.join()


def one_at_a_time(engine: Connection) -> None:
    measure(engine, "1 client", 1, 32, 200)
    measure(engine, "1 client, 1,000 waiting", 1, 32, 200, waiting=1000)
    measure(engine, "1 client at 2,048 tokens", 1, 2048, 100)


def many(engine: Connection) -> None:
    for clients in (16, 160):
        measure(engine, f"{clients} clients", clients, 32, 64)
    measure_delay(engine, 2048)


if __name__ == "__main__":
    Runner.use = use_timed
    print(f"{'':28} kernels ms between ms  share  tokens/s")
    with_engine(one_at_a_time, max_running=1)
    with_engine(many)
