"""A producer, scorer or trainer for test_failures.py. It runs until it is killed."""

import os
import random
import sys
import time

import numpy as np

from baton.rollouts import connect

GROUP, GROUPS, WIDTH = 4, 120, 2048


def payload(group):
    return np.arange(GROUP * WIDTH).reshape(GROUP, WIDTH) + group * 1_000_000


def produce(queue, note):
    for group in random.sample(range(GROUPS), GROUPS):  # every producer, in every life, puts every group
        queue.put("p", {"x": payload(group), "group": [group] * GROUP}, token=str(group))


def consume(queue, note, task, fields):
    while True:
        with queue.take("p", task, fields, 2 * GROUP, group=GROUP, min_size=GROUP) as batch:
            groups = batch["group"][::GROUP]
            assert np.array_equal(batch["x"], np.concatenate([payload(group) for group in groups]))
            note("took", task, *groups)
            time.sleep(random.random() / 20)  # most kills should hit a held lease
            if task == "score":
                queue.put("p", {"y": -batch["x"]}, rows=batch.rows)
            else:
                assert np.array_equal(batch["y"], -batch["x"])
            note("acking", task, *groups)
        note("acked", task, *groups)


if __name__ == "__main__":
    address, journal, role, seed = sys.argv[1:]
    random.seed(seed)
    descriptor = os.open(journal, os.O_WRONLY | os.O_APPEND)

    def note(*words):
        os.write(descriptor, " ".join(map(str, [os.getpid(), *words])).encode() + b"\n")

    queue = connect(address)
    note("up", role)
    if role == "produce":
        produce(queue, note)
    else:
        consume(queue, note, role, ["x", "group"] + ["y"] * (role == "train"))
