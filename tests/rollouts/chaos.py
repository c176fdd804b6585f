"""Kills engines, routers and queue processes while weights are updated and a partition is filled and consumed.

The order of the blows is seeded; where each one lands in the work is up to the machine.
"""

import contextlib
import itertools
import os
import random
import signal
import tempfile
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from baton.request.errors import Conflict, Unavailable
from baton.rollouts import Engines, connect, fill
from tests.support.models import tiny_llama, tiny_llama_arrays
from tests.support.servers import free_port, is_gone, running, wait_for

KEY = "chaos"
PROMPTS, SAMPLES = [f"prompt number {number}" for number in range(6)], 2
FIELDS = ["prompt_ids", "response_ids", "logprobs", "weight_version", "seed", "group"]
SERVE = "serve", tiny_llama(), "--threads", 1, "--kv-tokens", 4096
# A command, and the worker of it that is killed. Without one, all its processes are, and it is started anew.
BLOWS = [
    ("a", "engine-0"),
    ("queue", "ledger"),
    ("router", None),
    ("queue", "unit-0"),
    ("b", None),
    ("queue", None),
    ("a", "engine-1"),
    ("b", "engine-0"),
    ("a", "api-0"),
    ("a", None),
    ("queue", "unit-1"),
]


def weights(version):
    """Version 0 is the served model. Any other has one value in fifty changed, in every tensor."""
    arrays, rng = tiny_llama_arrays(0), np.random.default_rng(version)
    for array in arrays.values() if version else ():
        array.reshape(-1)[rng.integers(array.size, size=array.size // 50)] *= -1
    return arrays


class Commands:
    def __init__(self, data):
        self.ports = {name: free_port() for name in ("a", "b", "router", "queue")}
        engines = [word for name in "ab" for word in ("--engine", f"http://127.0.0.1:{self.ports[name]}")]
        self._arguments = {
            "a": (*SERVE, "--engines", 2),
            "b": SERVE,
            "router": ("route", *engines),
            "queue": ("rollouts", "serve", "--data", data, "--units", 2),
        }
        self._stacks, self.servers = defaultdict(contextlib.ExitStack), {}

    def start(self, name):
        command = running(*self._arguments[name], env={"BATON_CLUSTER_KEY": KEY}, port=self.ports[name], ready=None)
        self.servers[name] = self._stacks[name].enter_context(command)

    def wait_ready(self, name):
        """A worker that is killed before its first start has ended would end its command."""
        server = self.servers[name]
        server.wait_until(lambda: "is ready" in server.log if name == "queue" else server.healthy())

    def strike(self, name, worker):
        server = self.servers[name]
        if worker:
            self.wait_ready(name)
            victim = server.wait_until(lambda: server.workers().get(worker))
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        else:
            victims = server.workers().values()
            os.killpg(server.process.pid, signal.SIGKILL)
            wait_for(lambda: all(map(is_gone, victims)))
            self._stacks[name].close()
            self.start(name)

    def close(self):
        for stack in self._stacks.values():
            stack.close()


def run_chaos(blows, seed):
    """Raises if a row is lost or doubled, or has other logprobs than its version gives. Returns counts."""
    rng, counts, rows, stop = random.Random(seed), Counter(), [], threading.Event()
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        commands = stack.enter_context(contextlib.closing(Commands(stack.enter_context(tempfile.TemporaryDirectory()))))
        stack.callback(stop.set)
        for step in (commands.start, commands.wait_ready):
            for name in commands.ports:
                step(name)
        url, address = commands.servers["router"].url, f"tcp://127.0.0.1:{commands.ports['queue']}"
        producer, consumer = (stack.enter_context(connect(address, key=KEY)) for _ in range(2))

        def train():
            engines = Engines(url, KEY)
            for version in itertools.count(1):
                while not stop.is_set():  # an update that got no answer is all or nothing, and is safe to repeat
                    try:
                        engines.update_weights(weights(version), version=version, sparse=True)
                        counts["updates"] += 1
                        break
                    except (Unavailable, Conflict):
                        counts["updates repeated"] += 1
                        stop.wait(0.2)
                if stop.wait(0.3):
                    return

        def produce():
            turns = 0
            while not stop.is_set() and not finishing.is_set():
                settings = {"n": SAMPLES, "seed": turns, "max_tokens": 48, "ignore_eos": True, "concurrency": 4}
                while not stop.is_set():
                    try:
                        fill(producer, "p", PROMPTS, engines=url, api_key=KEY, **settings)
                        break
                    except (Unavailable, Conflict):  # no engine at its start, or no copy left of the newest weights
                        counts["fills resumed"] += 1
                        stop.wait(0.2)
                turns += 1
            return turns

        def consume():
            while not stop.is_set():
                produced = producing.done()
                try:
                    batch = consumer.take("p", "train", FIELDS, SAMPLES, group=SAMPLES, timeout=0.2)
                except TimeoutError:
                    if produced:
                        return
                    continue
                stop.wait(0.03)  # so that blows meet leases
                batch.ack()
                rows.extend(zip(*(batch[field] for field in FIELDS), strict=True))
                if len(rows) % 3:  # the others stay, so that only their acknowledgements keep them from coming again
                    consumer.clear("p", batch.rows)

        def wait_for_progress():
            before = len(rows)
            wait_for(lambda: len(rows) > before or any(each.done() for each in actors), 180, "more rows")
            for actor in actors:
                assert not actor.done(), actor.result()

        finishing = threading.Event()
        producing = pool.submit(produce)
        actors = [producing, pool.submit(consume), pool.submit(train)]
        wait_for(lambda: counts["updates"] or actors[2].done(), what="the first update")
        deck = [blow for _ in range(0, blows, len(BLOWS)) for blow in rng.sample(BLOWS[:blows], len(BLOWS[:blows]))]
        for name, worker in deck[:blows]:
            if rng.random() < 0.6:  # the other blows fall while the last is still being recovered from
                wait_for_progress()
            stop.wait(rng.random() / 3)
            commands.strike(name, worker)
            counts["blows"] += 1
        wait_for_progress()
        finishing.set()
        turns = producing.result(180)
        actors[1].result(180)
        stop.set()
        actors[2].result(180)

        assert Counter(int(row[5]) for row in rows) == dict.fromkeys(range(len(PROMPTS)), turns * SAMPLES)
        assert len({int(row[4]) for row in rows}) == len(rows), "a row came twice"
        assert not consumer.status()["partitions"]["p"]["lost"]
    counts["rows"], counts["versions in rows"] = len(rows), rescore(rows)
    return counts


def rescore(rows):
    """On a server that has seen no blow, and gets each version whole. Returns the number of versions."""
    by_version = defaultdict(list)
    for prompt, response, logprobs, version, _, _ in rows:
        by_version[int(version)].append(([*prompt.tolist(), *response.tolist()], logprobs.tolist()))
    with running(*SERVE, env={"BATON_CLUSTER_KEY": KEY}) as judge:
        for version, samples in by_version.items():
            Engines(judge.url, KEY).update_weights(weights(version))
            for start in range(0, len(samples), 64):
                part = samples[start : start + 64]
                body = {"prompt": [ids for ids, _ in part], "max_tokens": 0, "echo": True, "logprobs": 0}
                for (_, stated), choice in zip(part, judge.call("/v1/completions", body)[1]["choices"], strict=True):
                    scores = np.float32(choice["logprobs"]["token_logprobs"][-len(stated) :]).tolist()
                    assert scores == stated, f"a row of version {version} has other logprobs than that version gives"
    return len(by_version)
