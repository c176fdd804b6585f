"""Scheduler and pool against a stand-in for KV storage, in which a slot holds the prefix that was computed there."""

import random

import pytest

from baton.backends.base import PAGE_TOKENS
from baton.engine.pool import PagePool, PageTable, pages_for
from baton.engine.scheduler import Plan, Scheduler, Sequence


class Simulation:
    def __init__(self, pages: int, step_tokens: int = 64, max_running: int = 8) -> None:
        self.pool = PagePool(pages)
        self.scheduler = Scheduler[Sequence](self.pool, step_tokens, max_running)
        self.slots: dict[tuple[int, int], tuple[int, ...]] = {}
        self.lengths: dict[Sequence, int] = {}  # at which each live sequence ends
        self.ended: list[Sequence] = []
        self.computed = 0

    def add(self, prompt: list[int], new_tokens: int = 1) -> Sequence:
        sequence = Sequence(list(prompt))
        sequence.first_output = len(prompt) - 1
        self.lengths[sequence] = len(prompt) + new_tokens
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence: Sequence) -> None:
        del self.lengths[sequence]
        self.scheduler.remove(sequence)
        self.ended.append(sequence)

    def step(self, jump: int = 1) -> Plan[Sequence]:
        plan = self.scheduler.plan()
        for source, target, count in plan.copies:
            self.slots |= {(target, offset): self.slots[source, offset] for offset in range(count)}
        written = [
            (self.slot(s, at), tuple(s.tokens[: at + 1])) for s, start, end in plan.work for at in range(start, end)
        ]
        assert len(dict(written)) == len(written), "two sequences write one slot"
        self.slots |= dict(written)
        self.computed += len(written)
        self.scheduler.commit(plan)
        for sequence in self.scheduler.running:
            for at in range(sequence.computed):
                assert self.slots[self.slot(sequence, at)] == tuple(sequence.tokens[: at + 1])
        for sequence, _, end in plan.work:
            if end == sequence.target:
                # Like a greedy model, so that equal prompts go on to fill equal pages.
                sequence.tokens += [sum(sequence.tokens) % 3] * min(jump, self.lengths[sequence] - end)
                sequence.target, sequence.first_output = len(sequence.tokens), len(sequence.tokens) - 1
                if len(sequence.tokens) == self.lengths[sequence]:
                    self.end(sequence)
        return plan

    def finish(self) -> None:
        while self.lengths:
            assert self.step().work, "live sequences make no progress"

    @staticmethod
    def slot(sequence: Sequence, position: int) -> tuple[int, int]:
        return sequence.table.pages[position // PAGE_TOKENS], position % PAGE_TOKENS


@pytest.mark.parametrize("seed", range(40))
def test_random_arrivals_cancellations_and_reservations_keep_every_invariant(seed):
    rng = random.Random(seed)
    step_tokens, max_running = rng.choice([1, 7, 16, 100]), rng.choice([1, 3, 16])
    sim = Simulation(rng.choice([6, 9, 14, 60]), step_tokens, max_running)
    stems = [[rng.randrange(3) for _ in range(50)] for _ in range(3)]
    arrivals, reserved = [], []
    for _ in range(150):
        prompt = rng.choice(stems)[: rng.randint(1, 50)] + [rng.randrange(3) for _ in range(rng.choice([0, 0, 9]))]
        if rng.random() < 0.25:
            arrivals.append(sim.add(prompt, rng.randint(1, 37)))
        if sim.lengths and rng.random() < 0.07:
            sim.end(rng.choice(list(sim.lengths)))
        if rng.random() < 0.05 and sim.pool.acquire(table := PageTable(), [], len(prompt), 0):
            reserved.append(table)
        if reserved and rng.random() < 0.1:
            sim.pool.release(reserved.pop(), [], 0)
        plan = sim.step(jump=rng.choice([1, 1, 1, 5]))
        assert len(plan.work) <= max_running
        assert sum(end - start for _, start, end in plan.work) <= step_tokens + len(plan.work)
        assert {sequence for sequence, _, _ in plan.work} >= set(sim.scheduler.running), "a running one was skipped"
        begun = [sequence.cached is not None for sequence in arrivals if sequence in sim.lengths]
        assert begun == sorted(begun, reverse=True), "one began before an earlier arrival"
        sim.pool.audit([*(sequence.table for sequence in sim.lengths), *reserved])
    for table in reserved:
        sim.pool.release(table, [], 0)
    sim.finish()
    assert sorted(map(id, sim.ended)) == sorted(map(id, arrivals))
    assert sim.pool.available == sim.pool.size
    sim.pool.audit([])


@pytest.mark.parametrize("step_tokens", [16, 40, 1000])
def test_arrivals_together_compute_a_common_prefix_once(step_tokens):
    sim = Simulation(pages=40, step_tokens=step_tokens)
    for index in range(8):
        sim.add([*range(160), *[1000 + index] * 5])
    sim.finish()
    assert sim.computed == 160 + 8 * 5


@pytest.mark.parametrize("common", [0, 1, 15, 16, 17, 36, 37])
def test_a_prefix_is_reused_at_any_token_boundary(common):
    sim = Simulation(pages=10)
    sim.add(list(range(37)))
    sim.finish()
    second = sim.add([*range(common), 99, 99])
    sim.finish()
    assert second.cached == common


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    sim = Simulation(pages=7)
    for prompt in ([1] * 48, [2] * 48, [1] * 49, [3] * 16):
        sim.add(prompt)
        sim.finish()
    assert sim.pool.acquire(PageTable(), [1] * 48, 48, 0) == (48, None)
    assert sim.pool.acquire(PageTable(), [2] * 48, 48, 0) == (32, None)


def test_low_pages_are_used_first():
    sim = Simulation(pages=1000)
    for _ in range(20):
        sim.add([7] * 40, new_tokens=20)
        sim.finish()
    assert max(page for page, _ in sim.slots) <= pages_for(60)


def test_a_preempted_sequence_keeps_its_place_and_its_cache():
    sim = Simulation(pages=4)
    first, second, third = sim.add([1] * 8, 40), sim.add([2] * 8, 40), sim.add([3] * 40, 2)
    sim.finish()
    assert sim.scheduler.preemptions == 1
    assert sim.ended == [first, second, third]
    assert sim.computed == 47 + 47 + 41 + PAGE_TOKENS  # it lost the one page that the first needed


def test_the_audit_notices_a_lost_page_and_a_wrong_count():
    pool, table = PagePool(4), PageTable()
    pool.acquire(table, [], 20, 0)
    with pytest.raises(RuntimeError, match="lost"):
        pool.audit([])
    pool.share(table, [5] * 20, 20)
    with pytest.raises(RuntimeError, match="holders"):
        pool.audit([table, PageTable(table.pages[:1], shared=1)])
