"""The rollout queue's speed.

    python benchmarks/rollouts.py versus     # put + take + clear, in turns with TransferQueue 0.1.11
    python benchmarks/rollouts.py durable    # the same in memory and with --data, which goes under TMPDIR
    python benchmarks/rollouts.py scale      # take, from partitions of 10,000 to 1,000,000 rows

`versus` needs `pip install TransferQueue==0.1.11` and starts a local Ray for it. Ray looks up cloud metadata addresses
as it starts; run it in a network namespace with loopback alone to keep it on this machine.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

from baton.rollouts import connect


@contextlib.contextmanager
def baton_queue(*flags):
    command = [sys.executable, "-m", "baton", "rollouts", "serve", "--port", "0", "--units", "1", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(word for word in server.stdout.readline().split() if "://" in word).rstrip(",")
            with connect(address) as queue:
                yield queue
        finally:
            server.terminate()


@contextlib.contextmanager
def transfer_queue():
    os.environ["TQ_LOGGING_LEVEL"] = "ERROR"
    import ray
    import transfer_queue as tq
    from omegaconf import OmegaConf

    ray.init(num_cpus=4, include_dashboard=False, logging_level="error")
    try:
        tq.init(OmegaConf.create({"backend": {"SimpleStorage": {"num_data_storage_units": 1}}}))
        yield tq.get_client()
        tq.close()
    finally:
        ray.shutdown()


def timed(work, *arguments):
    start = time.perf_counter()
    result = work(*arguments)
    return 1000 * (time.perf_counter() - start), result


def versus(rounds):
    import torch
    from tensordict import TensorDict

    with baton_queue() as queue, transfer_queue() as client:

        def ours(data):
            queue.put("bench", data)
            with queue.take("bench", "train", ["x"], len(data)) as batch:
                fetched = batch["x"]
            queue.clear("bench")
            return fetched

        def theirs(data):
            client.put(data, partition_id="bench")
            fetched = client.get_data(client.get_meta(["x"], len(data), "bench", task_name="train"))["x"]
            client.clear_partition("bench")
            return fetched

        print(f"{'int64':<24}{'Baton, ms':>12}{'TransferQueue':>15}{'ratio':>8}")
        for shape, repeats in (((64, 512), 25), ((64, 512 * 1024), 1), ((1024, 32 * 1024), 1)):
            data = TensorDict({"x": torch.randint(2**62, shape)}, [shape[0]])
            times = {ours: [], theirs: []}
            for turn in range(rounds + 1):
                for cycle, own in times.items():
                    for _ in range(repeats):
                        milliseconds, fetched = timed(cycle, data)
                        assert all(map(torch.equal, fetched.unbind(), data["x"])) and len(fetched) == len(data)
                        del fetched
                        if turn:  # the first turn warms both up
                            own.append(milliseconds)
            a, b = map(statistics.median, times.values())
            name = f"{shape[0]} x {shape[1]}, {data['x'].nbytes / 2**20:g} MiB"
            print(f"{name:<24}{a:>12.2f}{b:>15.2f}{b / a:>7.1f}x", flush=True)


def durable(rounds):
    """Medians of the put alone, and of the whole cycle."""
    rng = np.random.default_rng(0)
    group = {"ids": [rng.integers(50_000, size=200) for _ in range(8)], "text": ["word " * 100] * 8}
    cases = {
        "8 ragged rows, 2 fields": (group, 100),
        "64 x 512 int64": ({"x": rng.integers(2**62, size=(64, 512))}, 100),
        "256 MiB in 64 rows": ({"x": rng.integers(2**62, size=(64, 512 * 1024))}, 1),
    }
    with tempfile.TemporaryDirectory() as folder, baton_queue() as memory, baton_queue("--data", folder) as disk:

        def cycle(queue, data):
            milliseconds, rows = timed(queue.put, "bench", data)
            queue.take("bench", "train", list(data), len(rows)).ack()
            queue.clear("bench")
            return milliseconds

        print(f"{'ms':<26}{'put: memory':>12}{'--data':>9}{'rate':>6}{'cycle: memory':>16}{'--data':>9}{'rate':>6}")
        for name, (data, repeats) in cases.items():
            times = {memory: [], disk: []}
            for turn in range(rounds + 1):
                for queue, own in times.items():
                    measured = [timed(cycle, queue, data) for _ in range(repeats)]
                    own += measured if turn else []
                    queue.status()  # waits for the drops
            (cycle_a, put_a), (cycle_b, put_b) = (np.median(own, axis=0) for own in times.values())
            puts = f"{put_a:>12.2f}{put_b:>9.2f}{put_a / put_b:>6.2f}"
            print(f"{name:<26}{puts}{cycle_a:>16.2f}{cycle_b:>9.2f}{cycle_a / cycle_b:>6.2f}", flush=True)


def scale(rounds):
    """Takes of 64 rows, in turns. The first nine tenths of each partition have no reward, or were consumed."""
    cases = {"all ready": ("a", ["x"]), "few ready": ("b", ["x", "reward"]), "most consumed": ("c", ["x"])}
    sizes = (10_000, 100_000, 1_000_000)
    with baton_queue() as queue:

        def take(size, task, fields):
            batch = queue.take(str(size), task, fields, 64, timeout=0)
            batch.release()

        for size in sizes:
            for start in range(0, size, 1000):
                rows = queue.put(str(size), {"x": np.zeros((1000, 8), np.int64)})
                if start >= 0.9 * size:
                    queue.put(str(size), {"reward": np.zeros(1000)}, rows=rows)
                else:
                    queue.take(str(size), "c", ["x"], 1000, fetch=False).ack()
        times = {(size, case): [] for size in sizes for case in cases}
        for _ in range(50 * rounds):
            for (size, case), own in times.items():
                own.append(timed(take, size, *cases[case])[0])
    print(f"{'rows':>10}" + "".join(f"{case + ', ms':>20}" for case in cases))
    for size in sizes:
        print(f"{size:>10,}" + "".join(f"{statistics.median(times[size, case]):>20.2f}" for case in cases))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["versus", "durable", "scale"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    {"versus": versus, "durable": durable, "scale": scale}[arguments.which](arguments.rounds)
