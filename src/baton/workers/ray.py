"""Workers as Ray actors, spread over a cluster's nodes. The supervisor restarts them, not Ray."""

import logging
import os
import socket
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.request.errors import SetupError
from baton.workers.context import Context, Report
from baton.workers.launcher import Launcher, Place, Process, Worker
from baton.workers.logs import configure_logging

_PLACEMENT_SECONDS = 30
_INHERITED = ("BATON_LOG_LEVEL", "BATON_LOG_FORMAT", "OPENBLAS_NUM_THREADS", "TOKENIZERS_PARALLELISM")


class RayLauncher(Launcher):
    def __init__(self, address: str) -> None:
        self._groups: list[PlacementGroup] = []
        self._bundles: dict[str, PlacementGroupSchedulingStrategy] = {}
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            _connect(address)

    def place(self, workers: Sequence[Worker]) -> list[Place]:
        # A bundle cannot be empty.
        bundles = [{"CPU": worker.cpus or 0.01} | ({"GPU": worker.gpus} if worker.gpus else {}) for worker in workers]
        group = placement_group(bundles, strategy="SPREAD")
        self._groups.append(group)
        if not group.wait(_PLACEMENT_SECONDS):
            free = ray.available_resources()
            raise SetupError(
                f"the Ray cluster has no room for {len(bundles)} x {bundles[0]}:"
                f" {free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs are free"
            )
        for index, worker in enumerate(workers):
            self._bundles[worker.name] = PlacementGroupSchedulingStrategy(group, index)
        probe = ray.remote(_free_port)
        try:
            found = ray.get(
                [probe.options(num_cpus=0, scheduling_strategy=self._bundles[w.name]).remote() for w in workers]
            )
        except RayError as error:
            raise SetupError(f"cannot run on the Ray nodes; is Baton installed there? {_last_line(error)}") from error
        sharers = Counter(host for host, _ in found)
        return [Place(f"tcp://{_bracketed(host)}:{port}", host, sharers[host]) for host, port in found]

    def launch(self, worker: Worker, place: Place, restarts: int) -> Process:
        options = {"num_cpus": worker.cpus, "num_gpus": worker.gpus, "scheduling_strategy": self._bundles[worker.name]}
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | dict(worker.env)
        actor_class: Any = ray.remote(BatonWorker)
        return _Actor(actor_class.options(**options).remote(worker, place, restarts, env))

    def close(self) -> None:
        for group in self._groups:
            remove_placement_group(group)
        if self._connected_here:
            ray.shutdown()


def _connect(address: str) -> None:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if port.isdecimal():  # Ray itself would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        raise SetupError(f"cannot join the Ray cluster at {address}: {_last_line(error)}") from error


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _free_port() -> tuple[str, int]:
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return host, probe.getsockname()[1]


class BatonWorker:
    """The actor. The worker's function has a thread of its own, so that the actor can answer meanwhile."""

    def __init__(self, worker: Worker, place: Place, restarts: int, env: dict[str, str]) -> None:
        os.environ.update(env)
        configure_logging(worker.name)
        self._context = Context(worker.name, *place, restarts=restarts)
        arguments = (worker.target, lambda: worker.config)
        self._thread = threading.Thread(target=self._context.run, args=arguments, daemon=True)
        self._thread.start()

    def report(self) -> tuple[bool, Report]:
        return self._thread.is_alive(), self._context.report()

    def stop(self) -> None:
        self._context.stop()


class _Actor(Process):
    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._question: Any = None
        self._ended: str | None = None
        self.label = "on Ray"

    def ask(self) -> None:
        if self._question is None:
            self._question = self._actor.report.remote()

    def reports(self) -> list[Report]:
        if self._question is None or not ray.wait([self._question], timeout=0)[0]:
            return []
        question, self._question = self._question, None
        try:
            running, report = ray.get(question)
        except RayError:
            self._ended = "died"
            return []
        if not running:
            self.kill()
            self._ended = "returned"
        return [report]

    def ended(self) -> str | None:
        return self._ended

    def stop(self) -> None:
        self._actor.stop.remote()

    def kill(self) -> None:
        ray.kill(self._actor)
        self._ended = "was killed"
