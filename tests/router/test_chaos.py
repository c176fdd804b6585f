"""Engines are killed, frozen and drained around KV transfers while clients hang up. No reply may show it.

CHAOS_SEEDS=1,2,3 runs other seeds.
"""

import itertools
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.router.fleets import KINDS, Fleet, chat, stream

FAULTS = ("kill", "freeze", "drain")
MOMENTS = ("before", "during", "after")  # the transfers


def inflict(fleet: Fleet, fault: str, victim: str) -> None:
    if fault == "drain":
        fleet.control("drain", engine=victim)
    elif fault == "kill":
        fleet.process(victim).kill()
    else:
        fleet.process(victim).suspend()


def heal(fleet: Fleet, fault: str, victim: str) -> None:
    if fault == "freeze":
        fleet.process(victim).resume()
    elif fault == "drain":
        fleet.control("resume", engine=victim)


def disturbed_run(fleet: Fleet, bodies: list[dict], quitters: dict[int, int], fault: str, moment: str, victim: str):
    """`quitters` says which clients hang up, and after how many chunks."""
    generating, received = threading.Event(), fleet.total("kv_received_tokens")

    def client(index: int):
        chunks = itertools.count()
        return stream(fleet.front, bodies[index], lambda: generating.set() or next(chunks) == quitters.get(index))

    with ThreadPoolExecutor(len(bodies)) as threads:
        if moment == "before":
            inflict(fleet, fault, victim)
        try:
            replies = [threads.submit(client, index) for index in range(len(bodies))]
            if moment == "during":
                fleet.front.wait_until(lambda: fleet.total("kv_received_tokens") > received)
            elif moment == "after":
                assert generating.wait(120)
            if moment != "before":
                inflict(fleet, fault, victim)
            return [reply.result() for reply in replies]
        finally:
            heal(fleet, fault, victim)


@pytest.mark.parametrize("seed", os.environ.get("CHAOS_SEEDS", "0").split(","))
def test_every_surviving_reply_equals_its_undisturbed_run(fleet, single, seed):
    rng = random.Random(f"{seed}{bool(fleet.servers)}")
    moves = ("baton_failovers_total", "baton_migrations_total")
    before, (prefiller, decoder) = [fleet.front.metric(name) for name in moves], fleet.engines()
    for fault, moment in rng.sample(list(itertools.product(FAULTS, MOMENTS)), 9):
        fleet.control("strategy", strategy=rng.choice(["disaggregated", "balanced"]))
        victim = decoder if moment == "after" else rng.choice([prefiller, decoder])
        bodies = [chat(kind, rng.random(), rng.randint(100, 300), max_tokens=160) for kind in KINDS]
        quitters = {index: rng.randrange(3) for index in rng.sample(range(len(bodies)), 2)}
        replies = disturbed_run(fleet, bodies, quitters, fault, moment, victim)

        with ThreadPoolExecutor(len(bodies)) as threads:
            survivors = [
                (reply, threads.submit(stream, single, b)) for b, reply in zip(bodies, replies, strict=True) if reply
            ]
        assert len(survivors) >= len(bodies) - len(quitters)
        for reply, undisturbed in survivors:
            assert reply == undisturbed.result(), f"{fault} {victim} {moment} the transfers"
        fleet.wait_until_idle(timeout=25)  # less than a lease lasts, so that a forgotten one shows
    assert all(fleet.front.metric(name) > old for name, old in zip(moves, before, strict=True))
