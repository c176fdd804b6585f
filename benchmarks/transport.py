"""ZeroMQ beside the queue transport, between two processes: tokens, round trips and a 64 MiB tensor.

python -m benchmarks.transport
"""

import statistics
import time

import numpy as np

from baton.request.commands import Message
from baton.request.events import Tokens
from baton.wire import create_transport
from baton.workers import Supervisor, Worker

STEPS, STREAMS = 20_000, 16
TENSOR_BYTES = 64 << 20


class Steps(Message, frozen=True):
    """Asks for `count` messages, each with one token for each of `streams` requests, as an engine sends them."""

    count: int
    streams: int


class Tensor(Message, frozen=True):
    data: np.ndarray


def answer(name, context):
    with create_transport(name).listen(context.address, Steps | Tensor) as listener:
        context.ready()
        while True:
            context.beat()
            for peer, item in listener.receive(1):
                if isinstance(item, Tensor):
                    listener.send(peer, [Tokens("tensor", [int(item.data[-1])])])
                elif isinstance(item, Steps):
                    for step in range(item.count):
                        listener.send(peer, [Tokens("request", [step])] * item.streams)


def median_seconds(connection, item, replies, repeats):
    times = []
    for _ in range(repeats):
        start, received = time.perf_counter(), 0
        connection.send([item])
        while received < replies:
            received += len(connection.receive())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    tensor = Tensor(np.ones(TENSOR_BYTES // 4, np.float32))
    for name in ("zmq", "queue"):
        with Supervisor() as supervisor:
            address = supervisor.start([Worker(name, "benchmarks.transport:answer", name)])[name]
            supervisor.wait_ready()
            with create_transport(name).connect(address, Tokens) as connection:
                single = STEPS / median_seconds(connection, Steps(STEPS, 1), STEPS, 3)
                batched = STEPS * STREAMS / median_seconds(connection, Steps(STEPS, STREAMS), STEPS * STREAMS, 3)
                trip = median_seconds(connection, Steps(1, 1), 1, 2000)
                speed = TENSOR_BYTES / median_seconds(connection, tensor, 1, 7)
        print(
            f"{name:<6}{single:>10,.0f} tokens/s one a message{batched:>12,.0f} at {STREAMS} a message"
            f"{trip * 1e6:>6.0f} us a round trip{speed / 1e9:>6.2f} GB/s for 64 MiB"
        )


if __name__ == "__main__":
    main()
