"""Which tokens the next step computes. There are no phases: a sequence has tokens known and tokens computed."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from baton.backends.base import PAGE_TOKENS
from baton.engine.pool import Copy, PagePool, PageTable, pages_for


class Sequence:
    """Its owner appends to `tokens`, and moves `target` and `first_output` on. The rest is the scheduler's."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.target = len(tokens)  # how many tokens are to be computed
        self.first_output = len(tokens)  # tokens from this position on need logits, so no cache can supply them
        self.computed = 0
        self.cached: int | None = None  # how many tokens the cache supplied; None until it first runs
        self.table = PageTable()


S = TypeVar("S", bound=Sequence)


@dataclass(slots=True)
class Plan(Generic[S]):
    copies: list[Copy] = field(default_factory=list)  # in order, before the step
    work: list[tuple[S, int, int]] = field(default_factory=list)  # positions [start, end); empty if all were cached


class Scheduler(Generic[S]):
    """First come, first served. A step gives every running sequence its next token, and prompts `step_tokens` more."""

    def __init__(self, pool: PagePool, step_tokens: int, max_running: int) -> None:
        self.pool = pool
        self.step_tokens = step_tokens
        self.max_running = max_running
        self.running: list[S] = []  # oldest first
        self.waiting: OrderedDict[S, None] = OrderedDict()  # preempted ones first
        self.preemptions = 0
        self.cached_tokens = 0
        self._refused: tuple[S, int] | None = None  # and the room there was: saves matching its prefix every step

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        """What it computed stays cached."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence in self.running:
            self.running.remove(sequence)
            self.pool.release(sequence.table, sequence.tokens, sequence.computed)

    def under_way(self) -> bool:
        """Whether any sequence has begun and not ended."""
        return bool(self.running) or (bool(self.waiting) and next(iter(self.waiting)).cached is not None)

    def pages_wanted(self) -> int:
        """What must stay available for the running sequences to grow and for the next one to start."""
        return len(self.running) + (pages_for(next(iter(self.waiting)).target) if self.waiting else 0)

    def plan(self, start_new: bool = True) -> Plan[S]:
        plan: Plan[S] = Plan()
        budget, index = self.step_tokens, 0
        while index < len(self.running):
            sequence = self.running[index]
            if sequence.target > len(sequence.table.pages) * PAGE_TOKENS and not self.pool.grow(
                sequence.table, sequence.target
            ):
                self.preempt_youngest()
                continue
            if sequence.computed < sequence.target:
                budget -= self._assign(plan, sequence, budget)
            index += 1
        while self.waiting and budget > 0 and len(self.running) < self.max_running:
            sequence = next(iter(self.waiting))
            if not (start_new or sequence.cached is not None) or not self._admit(plan, sequence):
                break
            budget -= self._assign(plan, sequence, budget)
        return plan

    def commit(self, plan: Plan[S]) -> None:
        self.pool.settle()
        for sequence, _, end in plan.work:
            sequence.computed = end
            if end // PAGE_TOKENS > sequence.table.shared:
                self.pool.share(sequence.table, sequence.tokens, end)

    def preempt_youngest(self) -> None:
        sequence = self.running[-1]
        self.remove(sequence)
        sequence.computed = 0
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _admit(self, plan: Plan[S], sequence: S) -> bool:
        """A page stays spare for each running sequence, so that an arrival is not preempted at once."""
        spare = len(self.running)
        room = self.pool.available - spare
        if self._refused is not None and self._refused[0] is sequence and room <= self._refused[1]:
            return False
        reusable = sequence.tokens[: min(sequence.first_output, sequence.target)]
        found = self.pool.acquire(sequence.table, reusable, sequence.target, spare)
        if found is None:
            self._refused = sequence, room
            return False
        self._refused = None
        sequence.computed, copy = found
        if copy:
            plan.copies.append(copy)
        if sequence.cached is None:
            sequence.cached = sequence.computed
            self.cached_tokens += sequence.computed
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _assign(self, plan: Plan[S], sequence: S, budget: int) -> int:
        """Returns the budget spent."""
        missing = sequence.target - sequence.computed
        count = min(missing, max(budget, 1))
        plan.work.append((sequence, sequence.computed, sequence.computed + count))
        if missing == 1:
            return 0
        self.pool.share(sequence.table, sequence.tokens, sequence.computed + count, promised=True)
        return count
