"""Kills, freezes and drains engines under running streams, and checks that no reply changes or hangs.

python benchmarks/chaos.py [--blows 1000] [--seed 0]

Each round starts three engines of a tiny model, in one `baton serve` or in three behind `baton route`, and changes the
strategy before each blow. A seed fixes the blows and the requests; the timing is the machine's.
"""

import argparse
import contextlib
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))
from baton.router.strategies import BUILT_IN
from tests.router.fleets import KINDS, Fleet, Reply, chat, routed, serving, stream
from tests.support.servers import wait_for

BLOWS_A_ROUND = 25  # an engine that is killed again and again restarts ever more slowly
CLIENTS = 4  # for each blow
HEALTH_TIMEOUT = 1
HUNG_SECONDS = 90

Case = tuple[dict[str, Any], Reply | None]  # a request, and its undisturbed reply


@contextlib.contextmanager
def start_fleet(remote: bool) -> Iterator[Fleet]:
    if remote:
        with routed(3, "--health-timeout", HEALTH_TIMEOUT) as fleet:
            yield fleet
    else:
        with serving("--engines", 3, "--api-workers", 2, "--health-timeout", HEALTH_TIMEOUT) as server:
            server.wait_until(lambda: "Baton is ready" in server.log)
            yield Fleet(server)


def strike(fleet: Fleet, kind: str, victim: str, rng: random.Random) -> None:
    """Returns once the blow is undone, or the engine's next process runs."""
    if kind == "drain":
        fleet.control("drain", engine=victim)
        fleet.control("resume", engine=victim)
    elif kind == "freeze":
        (process := fleet.process(victim)).suspend()
        time.sleep(rng.choice([0.1, 0.5, HEALTH_TIMEOUT + 0.7]))  # only the last is long enough to be noticed
        process.resume()
    else:
        (process := fleet.process(victim)).kill()
        wait_for(lambda: not process.is_running())


def blow(fleet: Fleet, victim: str, cases: list[Case], rng: random.Random, counts: Counter[str]) -> None:
    strategy, kind = rng.choice(list(BUILT_IN)), rng.choice(["kill", "freeze", "drain"])
    fleet.control("strategy", strategy=strategy)
    fleet.front.wait_until(lambda: fleet.engines()[victim]["state"] == "up")  # the others may still be restarting
    chosen, generating = rng.sample(cases, CLIENTS), threading.Event()
    salt = {"cache_salt": str(rng.random())}  # so that prompts are computed and moved anew each time
    with ThreadPoolExecutor(CLIENTS) as threads:
        replies = [threads.submit(stream, fleet.front, body | salt, generating.set) for body, _ in chosen]
        if rng.random() < 0.5:
            generating.wait(HUNG_SECONDS)
        time.sleep(rng.uniform(0, 0.03))
        counts["blows with streams open"] += not all(reply.done() for reply in replies)
        strike(fleet, kind, victim, rng)
        for reply, (_, right) in zip(replies, chosen, strict=True):
            try:
                outcome = "equal" if reply.result(HUNG_SECONDS) == right else "changed"
            except TimeoutError:
                outcome = "hung"
            except (AssertionError, OSError) as error:
                outcome = "failed"
                print(error)
            counts[outcome] += 1
            if outcome != "equal":
                print(f"{outcome}: {kind} {victim} under {strategy}\n{fleet.front.log[-2000:]}")
    counts[kind] += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blows", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, counts = random.Random(arguments.seed), Counter[str](changed=0, hung=0, failed=0)
    bodies = [chat(kind, rng.random(), rng.randint(60, 200), max_tokens=96) for kind in KINDS for _ in range(2)]
    with serving() as undisturbed:
        cases = [(body, stream(undisturbed, body)) for body in bodies]
    for number, done in enumerate(range(0, arguments.blows, BLOWS_A_ROUND), arguments.seed):
        with start_fleet(remote=number % 2 == 1) as fleet:
            victims = list(fleet.engines())
            for index in range(min(BLOWS_A_ROUND, arguments.blows - done)):
                blow(fleet, victims[index % len(victims)], cases, rng, counts)
            fleet.wait_until_idle(timeout=25)  # no page, lease or permit is left
            for name in ("failovers", "migrations"):
                counts[name] += int(fleet.front.metric(f"baton_{name}_total"))
        print(", ".join(f"{name} {count}" for name, count in sorted(counts.items())), flush=True)
    sys.exit(bool(counts["changed"] + counts["hung"] + counts["failed"]))


if __name__ == "__main__":
    main()
