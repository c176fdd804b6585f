"""The choice of loaded models under random requests and faults, against a supervisor that only keeps books."""

import random

import pytest

from baton.cli.serving.lineup import EngineFlags, ModelFlags, ServedModel, engine_workers
from baton.cli.serving.residency import Residency
from baton.engine.config import EngineConfig
from baton.workers.context import OUT_OF_MEMORY

SIZES = {"fixed": 20, "a": 30, "b": 40, "c": 50, "d": 80}


class Books:
    """Memory has room for `memory` bytes of weights, whatever the limit says."""

    def __init__(self, rng, memory):
        self.rng, self.memory, self.workers, self.states = rng, memory, {}, {}

    def __contains__(self, name):
        return name in self.workers

    def start(self, workers):
        for worker in workers:
            assert worker.name not in self
            self.workers[worker.name], self.states[worker.name] = worker, "starting"
        return {worker.name: "address" for worker in workers}

    def info(self, name):
        return SIZES[self.workers[name].config.model] if self.states[name] == "ready" else None

    def failure(self, name):
        return OUT_OF_MEMORY if self.states[name] == "failed" else None

    def dismiss(self, names):
        self.states |= dict.fromkeys(names, "leaving")

    def models(self, *states):
        return [w.config.model for name, w in self.workers.items() if name[0] == "e" and self.states[name] in states]

    def tick(self):
        for name in [name for name in self.workers if self.rng.random() < 0.3]:
            if self.states[name] == "leaving":
                del self.workers[name]
            elif self.states[name] == "starting":
                need = sum(map(SIZES.get, [*self.models("ready"), self.workers[name].config.model]))
                self.states[name] = "failed" if name[0] == "e" and need > self.memory else "ready"


def serve(seed, limit, memory):
    rng = random.Random(seed)
    books, held, answers = Books(rng, memory), {}, {}
    loads = {name: ModelFlags(load="at-start" if name == "fixed" else "on-demand") for name in SIZES}
    models = [ServedModel(name, name, EngineFlags(device="cpu"), flags) for name, flags in loads.items()]
    workers = engine_workers(models, EngineConfig(model=""), 0, on_ray=False, optional=True)

    def answer(holder, error):
        assert holder not in answers
        answers[holder] = error
        if error is None:
            held[holder] = holder[1]

    residency = Residency(books, models, workers, limit, answer)
    for step in range(1000):
        if 50 <= step < 450:  # "a" is asked for at every step, and still must give way
            for name in {"a", rng.choice([*SIZES, *["a"] * 30])}:
                residency.hold((step, name), name)
        books.tick()
        residency.advance()
        assert set(held.values()) <= set(books.models("ready"))
        assert sum(map(SIZES.get, books.models("starting", "ready", "leaving"))) <= limit
        for holder in [holder for holder in held if rng.random() < 0.2]:
            del held[holder]
            residency.let_go(holder)
        if step == 449:
            early = {holder[1] for holder, error in answers.items() if error is None}
    assert {(step, "a") for step in range(50, 450)} <= answers.keys()
    return early, [error for error in answers.values() if error]


@pytest.mark.parametrize("seed", range(5))
def test_every_request_is_served_within_the_limit_and_no_held_model_is_unloaded(seed):
    assert serve(seed, limit=100, memory=100) == (set(SIZES), [])


@pytest.mark.parametrize("seed", range(5))
def test_models_make_room_for_one_that_runs_out_of_memory_below_the_limit(seed):
    assert serve(seed, limit=1000, memory=100) == (set(SIZES), [])
