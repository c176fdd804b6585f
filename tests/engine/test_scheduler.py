"""Scheduler and pool against a stand-in for KV storage, in which a slot holds the prefix that was computed there."""

import random

import pytest

from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.step import UNREAD, PageCopy, Step
from baton.engine.pace import Costs, Pace
from baton.engine.plan import StepRules
from baton.engine.pool import PagePool, PageTable, pages_for
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence


class Reply(Sequence):
    """Like a greedy model's, so that equal prompts go on to fill equal pages. Its drafts are often right."""

    def __init__(self, prompt, new_tokens, rng, **fields):
        super().__init__(list(prompt), **fields)
        self.first_output, self.length, self.rng, self.jump = len(prompt) - 1, len(prompt) + new_tokens, rng, 1
        self.final_target = self.length - rng.randrange(2)  # the end may come unforeseen, as with a stop token

    def landmarks(self):
        return [self.target - 8]

    def guess(self):
        return 0.99

    def draft(self, length):
        tokens = list(self.tokens)
        for _ in range(min(length, self.rng.randrange(20), self.length - len(tokens) - 1)):
            tokens.append(sum(tokens) % 3 + (self.rng.random() < 0.1))
        return tuple(tokens[len(self.tokens) :])

    def set_wants(self, span, draft):
        span.outputs = int(span.start + len(span.tokens) >= self.target)

    def absorb(self, reaches_the_end, draft):
        for drafted in [*draft, None] if reaches_the_end else []:
            self.tokens.append(sum(self.tokens) % 3)
            if self.tokens[-1] != drafted:
                self.tokens += self.tokens[-1:] * min(self.jump - 1, self.length - len(self.tokens))
                break
        self.target, self.first_output = len(self.tokens), len(self.tokens) - 1


class Simulation:
    def __init__(self, pages, step_tokens=64, max_running=8, states=0, seconds=0.0, ahead=False, **rules) -> None:
        self.pool = PagePool(pages, states)
        self.scheduler = Scheduler[Reply](
            self.pool, StepRules(step_tokens, max_running, recurrent=bool(states), **rules)
        )
        self.slots: dict[tuple[int, int], tuple] = {}
        self.states: dict[int, tuple] = {}
        self.live: list[Reply] = []
        self.ended: list[Reply] = []
        self.computed, self.seconds, self.rng = 0, seconds, random.Random(0)
        self.ahead, self.under_way, self.drawn = ahead, None, {}

    def add(self, prompt: list[int], new_tokens: int = 1, salt: str = "", **fields) -> Reply:
        self.live.append(sequence := Reply(prompt, new_tokens, self.rng, **fields))
        sequence.table.namespace = "", salt
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence: Reply) -> None:
        self.live.remove(sequence)
        self.scheduler.remove(sequence)
        self.ended.append(sequence)

    def step(self) -> Step | None:
        """In the engine's order. One that only ends the last step returns that."""
        step = self.scheduler.plan()
        tokens = step and self.compute(step)
        last = self.commit()
        if step:
            self.scheduler.set_wants()
            self.under_way = step, tokens
            if not (self.ahead and self.scheduler.may_plan_ahead):
                self.commit()
        return step or last

    def compute(self, step: Step) -> int:
        self.copy(step.before)
        read, written, drawn = [], [], {}
        for span in step.spans:
            owner = next(each for each in self.live if each.arrival == span.sequence)
            seen = (owner.table.namespace, *owner.tokens[: span.start])
            assert not (self.pool.states and span.start) or self.states[span.state] == seen
            read += [(self.slot(span.pages, at), seen[: at + 2]) for at in range(span.start)]
            for at, token in enumerate(span.tokens, span.start):
                seen = (*seen, self.drawn[span.sequence] if token == UNREAD else token)
                written.append((self.slot(span.pages, at), seen))
            self.states[span.state], drawn[span.sequence] = seen, sum(seen[1:]) % 3
        assert len(dict(written)) == len(written), "two sequences write one slot"
        self.slots |= dict(written)
        assert all(self.slots[slot] == prefix for slot, prefix in read)
        self.computed, self.drawn = self.computed + len(written), drawn
        self.copy(step.after)
        return len(written)

    def commit(self) -> Step | None:
        if not self.under_way:
            return None
        (step, tokens), self.under_way = self.under_way, None
        self.scheduler.commit([span.outputs for span in step.spans], self.seconds * tokens)
        for sequence in list(self.scheduler.running):
            for at in range(sequence.computed):
                assert self.slots[self.slot(sequence.table.pages, at)] == (
                    sequence.table.namespace,
                    *sequence.tokens[: at + 1],
                )
            if len(sequence.tokens) == sequence.length:
                self.end(sequence)
        return step

    def copy(self, copies) -> None:
        for copy in copies:
            if isinstance(copy, PageCopy):
                self.slots |= {(copy.target, at): self.slots.get((copy.source, at)) for at in range(PAGE_TOKENS)}
            else:
                self.states[copy.target] = self.states.get(copy.source)

    def finish(self) -> None:
        for _ in range(5000):
            if not self.live:
                return
            assert self.step(), "live sequences make no progress"
        raise AssertionError("live sequences never end")

    def steps_until(self, condition) -> int:
        return next(count for count in range(5000) if condition() or not self.step())

    @staticmethod
    def slot(pages: list[int], position: int) -> tuple[int, int]:
        return pages[position // PAGE_TOKENS], position % PAGE_TOKENS


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("seed", range(100))
def test_random_arrivals_cancellations_drafts_and_reservations_keep_every_invariant(seed, ahead):
    rng = random.Random(seed)
    step_tokens, max_running, states = rng.choice([1, 7, 16, 100]), rng.choice([1, 3, 16]), rng.choice([0, 0, 1, 3, 30])
    pages, speculate = rng.choice([8, 9, 14, 60]), rng.random() < 0.5
    sim = Simulation(pages, step_tokens, max_running, states, ahead=ahead, speculate=speculate)
    stems = [[rng.randrange(3) for _ in range(80)] for _ in range(3)]
    arrivals, reserved = [], []
    for _ in range(150):
        prompt = rng.choice(stems)[: rng.randint(1, 80)] + [rng.randrange(3) for _ in range(rng.choice([0, 0, 9]))]
        if rng.random() < 0.25:
            who = {"call_id": (client := rng.choice("ab"), rng.randrange(3)), "client": client}
            arrivals.append(sim.add(prompt, rng.randint(1, 37), rng.choice(["", "", "salt"]), **who))
            arrivals[-1].jump = rng.choice([1, 1, 1, 5])
        if sim.live and rng.random() < 0.07:
            sim.end(rng.choice(sim.live))
        if sim.scheduler.running and rng.random() < 0.05:
            sim.scheduler.preempt(rng.choice(sim.scheduler.running))
        if rng.random() < 0.05 and sim.pool.acquire(table := PageTable(), [], len(prompt), 0):
            reserved.append(table)
        if reserved and rng.random() < 0.1:
            sim.pool.release(reserved.pop(), [], 0)
        if sim.step():
            planned = sim.scheduler.latest.works.values()
            assert len(planned) <= max_running
            assert sum(work.end - work.start for work in planned) <= step_tokens + len(planned)
        sim.pool.audit([*(sequence.table for sequence in sim.live), *reserved])
    for table in reserved:
        sim.pool.release(table, [], 0)
    sim.finish()
    sim.commit()
    assert sorted(map(id, sim.ended)) == sorted(map(id, arrivals))
    assert sim.pool.available == sim.pool.size
    sim.pool.audit([])


@pytest.mark.parametrize("states", [0, 20])
@pytest.mark.parametrize("step_tokens", [16, 40, 1000])
def test_arrivals_together_compute_a_common_prefix_once(step_tokens, states):
    sim = Simulation(pages=40, step_tokens=step_tokens, states=states)
    for index in range(8):
        sim.add([*range(160), *[1000 + index] * 5])
    sim.finish()
    assert 0 <= sim.computed - (160 + 8 * 5) <= (PAGE_TOKENS if states else 0)  # to find where they fork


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
    assert sim.pool.acquire(PageTable(), [1] * 48, 48, 0).tokens == 48
    assert sim.pool.acquire(PageTable(), [2] * 48, 48, 0).tokens == 32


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


def test_one_that_waits_for_pages_does_not_shut_out_those_before_it_in_its_own_call():
    sim = Simulation(pages=5)
    elder = Reply([1] * 60, 2, sim.rng, call_id="one call")
    younger = sim.add([2] * 30, 5, call_id="one call")
    sim.live.append(elder)
    sim.scheduler.add(elder)  # late, as after a read from disk
    sim.step()
    sim.scheduler.preempt(younger)
    sim.finish()
    assert sim.ended == [younger, elder]


def test_nobody_is_preempted_for_a_newcomer_that_would_still_not_fit():
    sim = Simulation(pages=9, step_tokens=200)
    sim.add([1] * 70, 8, client="a")
    sim.add([2] * 5, 8, client="a")
    sim.step()
    sim.add([3] * 70, client="b")
    sim.finish()
    assert sim.scheduler.preemptions == 0


def test_steps_that_preempt_still_make_progress_when_planned_ahead():
    """A lease holds what the newcomer lacks, so each step displaces a reply for nothing."""
    sim = Simulation(pages=12, step_tokens=200, ahead=True)
    sim.pool.acquire(lease := PageTable(), [], 5 * PAGE_TOKENS, 0)
    replies = [sim.add([index] * 3, 12, client="a") for index in range(3)]
    sim.step()
    sim.add([9] * 100, client="b")
    assert sim.steps_until(lambda: len(sim.ended) == len(replies)) <= 16
    sim.pool.release(lease, [], 0)
    sim.finish()


def test_the_audit_notices_a_lost_page_and_a_wrong_count():
    pool, table = PagePool(4), PageTable()
    pool.acquire(table, [], 20, 0)
    with pytest.raises(RuntimeError, match="lost"):
        pool.audit([])
    pool.share(table, [5] * 20, 20)
    with pytest.raises(RuntimeError, match="holders"):
        pool.audit([table, PageTable(table.pages[:1], shared=1)])


def test_namespaces_share_nothing_and_evictions_are_told():
    sim, evicted = Simulation(pages=4), []
    sim.pool._on_evict = evicted.append
    cached = []
    for salt in ("a", "a", "b", "a"):
        sequence = sim.add([1] * 40, salt=salt)
        sim.finish()
        cached.append(sequence.cached)
    assert cached == [0, 39, 0, 16]
    assert evicted == [8, 16, 8, 16]
    sim.pool.forget_cached()
    assert not sim.pool._roots


def test_states_are_kept_at_the_end_of_a_prompt_and_a_reply_and_where_prompts_fork():
    sim, system = Simulation(pages=200, states=8), list(range(100, 200))

    def cached(prompt, new_tokens=1):
        sequence = sim.add(prompt, new_tokens)
        sim.finish()
        return sequence.cached

    assert cached([*system, *[1] * 70], 25) == 0
    assert cached([*sim.ended[0].tokens, 9, 9]) == 194
    assert cached([*system, *[1] * 66, 7, 7]) == 160
    assert cached([*system, *[2] * 70]) == 0
    assert cached([*system, *[3] * 70]) == 96


def test_a_short_prompt_passes_long_ones_and_they_do_not_starve():
    sim = Simulation(pages=2000, max_running=64)
    long = [sim.add([index] * 640) for index in range(3)]
    sim.step()
    for index in range(20):
        short = [sim.add([100 + 3 * index + each] * 20) for each in range(3 if index else 1)]
        sim.step()
        assert index or short[0] in sim.ended
    assert long[0] in sim.ended


def test_priority_orders_a_clients_own_prompts_and_not_anothers():
    sim = Simulation(pages=200)
    late, other, urgent = (
        sim.add([index] * 320, client=client, priority=priority)
        for index, (client, priority) in enumerate([("a", 0), ("b", 9), ("a", -1)])
    )
    sim.steps_until(lambda: sim.ended)
    assert (set(sim.ended), late.computed) == ({other, urgent}, 0)


@pytest.mark.parametrize("many", [{"call_id": "one call"}, {"client": "one key"}])
@pytest.mark.parametrize("limits", [{"max_running": 40, "pages": 999}, {"max_running": 99, "pages": 100}])
def test_one_who_fills_the_engine_holds_up_nobody_else(many, limits):
    sim = Simulation(**limits, seconds=0.25, paced=True)  # so slow that a step holds 8 tokens
    for index in range(100):
        sim.add([index] * 3, 28, **many)
    sim.steps_until(lambda: sim.scheduler.steps == 60)
    newcomer = sim.add([7] * 4, 20)
    assert sim.steps_until(lambda: newcomer in sim.ended) <= 22
    sim.finish()


def test_a_step_of_replies_is_bounded_by_its_cost_and_all_take_turns():
    sim = Simulation(pages=400, max_running=30, step_tokens=999, seconds=0.25, costs=Costs(read=0.01))
    replies = [sim.add([index] * 100, 50) for index in range(30)]
    sim.steps_until(lambda: not sim.scheduler.waiting)
    for _ in range(5):
        sim.step()
    before = [len(reply.tokens) for reply in replies]
    sizes = [len(sim.step().spans) for _ in range(12)]
    gained = [len(reply.tokens) - length for reply, length in zip(replies, before, strict=True)]
    assert max(sizes) <= 9  # 2 s, and one that begins within them
    assert min(gained) >= max(gained) - 1 > 0


@pytest.mark.parametrize(
    ("seconds", "alone", "shared"), [(0.032, 2000, 200), (0.32, 200, 96), (2.5, 25.6, 25.6), (60.0, 8, 8)]
)
def test_the_budget_follows_the_measured_speed(seconds, alone, shared):
    pace = Pace()
    pace.observe(1, 5.0, has_prompts=False)
    assert pace.budget(shared=False) == 32
    pace.observe(32, seconds, has_prompts=True)
    assert (pace.budget(shared=False), pace.budget(shared=True)) == pytest.approx((alone, shared))


def test_one_slow_step_is_soon_forgotten():
    pace = Pace()
    pace.observe(32, 60.0, has_prompts=True)
    pace.observe(1, 0.01, has_prompts=False)
    assert pace.budget(shared=False) == pytest.approx(100)


def test_scarce_places_go_to_the_oldest_and_to_the_key_that_holds_fewest():
    sim = Simulation(pages=999, max_running=4)
    for index in range(4):
        sim.add([index] * 3, 5 + 3 * index, client="a")
    long = sim.add([9] * 40, 12, client="a")
    flood = [sim.add([10 + index] * 3, 12, client="a") for index in range(40)]
    sim.steps_until(lambda: long.cached is not None)
    assert [each.cached for each in flood] == [None] * 40
    others = [sim.add([99 + index] * 3, 200, client="b") for index in range(2)]
    assert sim.steps_until(lambda: all(each.cached is not None for each in others)) < 12
