"""How fast cached KV moves from one engine process to another: from `RemoteSend` to its `Done`.

python -m benchmarks.kv_transfer [MODEL] [--tokens N]

The first line is the transport's own rate: as many bytes in one array, over the sockets of one command.
"""

import argparse
import random
import statistics
import time

import numpy as np

from baton.backends import create_backend
from baton.checkpoints import open_checkpoint
from baton.engine.config import EngineConfig
from baton.models import load_network
from baton.request.commands import PrepRecv, Release, RemoteSend, Reply
from baton.request.events import Failed, Tokens
from baton.wire import Connection, create_transport
from baton.workers import Supervisor, Worker
from benchmarks.transport import Tensor, median_seconds

KEY = "benchmark"
REPEATS = 7


def ask(engine: Connection, command: object) -> Reply:
    engine.send([command])
    (reply,) = engine.receive()
    if isinstance(reply, Failed):
        raise reply.problem.to_error()
    return reply


def transport_seconds(size: int) -> float:
    with Supervisor() as supervisor:
        address = supervisor.start([Worker("zmq", "benchmarks.transport:answer", "zmq")])["zmq"]
        supervisor.wait_ready()
        with create_transport("zmq").connect(address, Tokens) as connection:
            return median_seconds(connection, Tensor(np.ones(size, np.uint8)), 1, REPEATS)


def transfer_seconds(model: str, length: int, shared_folder: bool, trusted: bool) -> float:
    with Supervisor() as supervisor:
        settings = {"model": model, "quantize": "int8", "threads": 1, "context": length, "kv_tokens": length}
        settings |= {"cluster_key": KEY, "trusted_network": trusted}
        settings["folder"] = str(supervisor.folder) if shared_folder else None
        configs = [EngineConfig(name=name, **settings) for name in ("sender", "receiver")]
        addresses = supervisor.start([Worker(each.name, "baton.engine.process:run_engine", each) for each in configs])
        vocab_size = supervisor.wait_ready()["sender"].vocab_size
        tokens, other = ([random.randrange(vocab_size) for _ in range(length)] for _ in range(2))
        transport, seconds = create_transport(key=KEY), []
        with (
            transport.connect(addresses["sender"], Reply) as sender,
            transport.connect(addresses["receiver"], Reply) as receiver,
        ):
            for _ in range(1 + REPEATS):  # the first also computes the KV
                lease = ask(receiver, PrepRecv("", "lease", tokens)).lease
                assert lease.begin == 0
                start = time.perf_counter()
                ask(sender, RemoteSend("", tokens, 0, lease))
                seconds.append(time.perf_counter() - start)
                ask(receiver, Release("", "lease"))
                ask(receiver, PrepRecv("", "evict", other))
                ask(receiver, Release("", "evict"))
        return statistics.median(seconds[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_args()
    size = args.tokens * load_network(open_checkpoint(args.model), create_backend()).cache_shape.token_bytes
    print(f"{args.tokens} tokens, {size / 1e6:.1f} MB, median of {REPEATS}")
    bare = transport_seconds(size)
    print(f"{'transport':14} {bare * 1000:7.1f} ms {size / bare / 1e9:6.2f} GB/s", flush=True)
    for label, *path in [("one command", True, False), ("TCP, trusted", False, True), ("TCP, CURVE", False, False)]:
        seconds = transfer_seconds(args.model, args.tokens, *path)
        print(f"{label:14} {seconds * 1000:7.1f} ms {size / seconds / 1e9:6.2f} GB/s {bare / seconds:5.0%}", flush=True)
