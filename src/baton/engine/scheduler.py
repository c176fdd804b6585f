"""Which tokens the next step computes: `step = plan()`, the backend runs it, and `commit` takes the outcomes."""

import math
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.step import Copy, Outcome, StateCopy, Step
from baton.engine.admission import Admission
from baton.engine.fairness import first_served, take_turns
from baton.engine.pace import Costs, Pace
from baton.engine.pool import PagePool
from baton.engine.sequence import ClientCall, Sequence

S = TypeVar("S", bound=Sequence)

LONGEST_DRAFT = 23


@dataclass(frozen=True)
class StepRules:
    """What the settings and the model allow of a step."""

    step_tokens: int  # of prompts
    max_running: int
    paced: bool = False  # prompts are also held to the step's budget
    speculate: bool = False
    costs: Costs = field(default_factory=Costs)
    longest_span: int = 1 << 30
    whole_spans: bool = False  # an encoder's cannot be cut, and nothing of them is cached
    recurrent: bool = False  # a draft is taken back by returning to a copy of the state


@dataclass(slots=True)
class Work:
    """A sequence's part in the step being planned: positions [start, end), and a draft. It may be empty."""

    start: int
    end: int
    draft: list[int] = field(default_factory=list)
    copy: int = -1  # a state: the sequence's own before a draft, or after a prompt's tokens, to be saved


class Scheduler(Admission[S], Generic[S]):
    """A step gives each reply its next token and prompts a share, within a budget. Room that is left goes to drafts."""

    def __init__(self, pool: PagePool, rules: StepRules) -> None:
        super().__init__(pool, rules.max_running, caches=not rules.whole_spans)
        self.rules = rules
        self.pace = Pace()
        self.planned: dict[S, Work] = {}
        self.unready: list[S] = []  # for the last step
        self.steps = self.computed_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self._cost = 0.0  # of the step being planned
        self._prompt_tokens = 0

    def plan(self, start_new: bool = True) -> Step | None:
        """None if there is nothing to do."""
        self.planned, self._cost, self._prompt_tokens = {}, 0.0, 0
        self.grow()
        if newcomer := self.make_room(start_new):
            self.planned[newcomer] = Work(newcomer.computed, newcomer.computed)
        ready, self.unready = list[S](), []
        for sequence in self.running:
            if sequence.computed < sequence.target:
                (ready if sequence.ready() else self.unready).append(sequence)
        budget = self.pace.budget(shared=len(self.running) + self.waiting > 1)
        replies = [sequence for sequence in ready if sequence.target - sequence.computed == 1]
        all_served = self._plan_replies(replies, budget)
        if len(replies) < len(ready) or self.waiting:
            reading = [sequence for sequence in ready if sequence.target - sequence.computed > 1]
            self._plan_prompts(
                reading, max(budget - self._cost, budget / 2) if self.rules.paced else math.inf, start_new
            )
        if self.rules.speculate and replies and all_served and not self._prompt_tokens:
            self._plan_drafts(replies, budget)
        return self._step() if self.planned else None

    def commit(self, outcomes: list[Outcome], seconds: float) -> None:
        """Pages and states are shared only now, once it is known which tokens were accepted."""
        self.steps += 1
        self.pool.settle()
        self.pace.observe(self._cost, seconds, has_prompts=self._prompt_tokens > 0)
        spans = (entry for entry in self.planned.items() if entry[1].start < entry[1].end)
        for (sequence, work), outcome in zip(spans, outcomes, strict=True):
            sequence.absorb(outcome, work.draft)
            self.computed_tokens += work.end - work.start
            table = sequence.table
            table.state_tokens = sequence.computed = self._take_back(sequence, work) if work.draft else work.end
            if self.caches and sequence.computed // PAGE_TOKENS > table.shared:
                self.pool.share(table, sequence.tokens, sequence.computed)
            if work.copy >= 0 and not work.draft:
                self.pool.save_state(work.copy, table, sequence.tokens, work.end, sequence.saves[work.end])

    def _plan_replies(self, replies: list[S], budget: float) -> bool:
        """Whether all fit. Otherwise they take turns."""
        span_cost = self.rules.costs.span
        crowded = sum(span_cost(sequence.computed, 1, 1) for sequence in replies) > budget
        for sequence in take_turns(replies) if crowded else replies:
            if self._cost >= budget:
                break
            self.planned[sequence] = Work(sequence.computed, sequence.target)
            self._cost += span_cost(sequence.computed, 1, 1)
            sequence.served_at = self.steps + 1
        return not crowded

    def _plan_prompts(self, reading: list[S], budget: float, start_new: bool) -> None:
        """A few calls get equal shares, and what they leave goes to the others, shortest first."""
        begun: dict[ClientCall, list[S]] = {}
        for sequence in reading:
            begun.setdefault(sequence.call, []).append(sequence)
        unread = {call: call.waiting_tokens for call in self.admissible(start_new)}
        for call, sequences in begun.items():
            unread[call] = call.waiting_tokens + sum(sequence.target - sequence.computed for sequence in sequences)
        favoured = first_served(unread, self.running)
        tokens, limit = self.rules.step_tokens, self._cost + budget
        parts = max(1, min(len(favoured), int(min(tokens, budget)) // PAGE_TOKENS))
        shares = [(call, parts) for call in favoured]
        shares += [(call, 1) for call in sorted(unread, key=lambda call: (call.priority, unread[call], call.arrival))]
        for call, part in shares:
            if self._prompt_tokens >= tokens or self._cost >= limit:
                break
            until = min(tokens, self._prompt_tokens + tokens // part), min(limit, self._cost + budget / part)
            self._serve(call, begun.setdefault(call, []), reading, until, start_new)

    def _serve(
        self, call: ClientCall, begun: list[S], reading: list[S], until: tuple[int, float], start_new: bool
    ) -> None:
        """A call's prompts go in order. One that would repeat another's next tokens lends that one its turn."""
        for sequence in begun:
            self._assign(sequence, until)
        while call.waiting and self._prompt_tokens < until[0] and self._cost < until[1]:
            sequence = next(iter(call.waiting))
            if not self.may_admit(sequence, start_new):
                return
            if leader := self._leader_of(sequence, reading):
                self._assign(leader, until)
                if self._leader_of(sequence, reading):
                    return
            elif self.admit(sequence):
                self.planned[sequence] = Work(sequence.computed, sequence.computed)
                if not sequence.ready():
                    self.unready.append(sequence)
                    return
                begun.append(sequence)
                reading.append(sequence)
                self._assign(sequence, until)
            else:
                return

    def _leader_of(self, sequence: S, reading: list[S]) -> S | None:
        """One that is about to compute more of this one's prefix. It is told to save its state there."""
        for other in reading:
            work = None if self.pool.states else self.planned.get(other)  # a state can be shared only after its step
            end = ((work.end if work else other.computed) // PAGE_TOKENS + 1) * PAGE_TOKENS
            most = min(sequence.reusable, other.target)
            if end <= most and other.table.namespace == sequence.table.namespace and _agree(sequence, other, end):
                if self.pool.states:
                    while end + PAGE_TOKENS <= most and _same_page(sequence, other, end + PAGE_TOKENS):
                        end += PAGE_TOKENS
                    other.saves[end] = True
                return other
        return None

    def _assign(self, sequence: S, until: tuple[int, float]) -> None:
        """Lengthen its span until the step has so many prompt tokens, or costs so much."""
        rules, work = self.rules, self.planned.get(sequence) or Work(sequence.computed, sequence.computed)
        tokens, cost = until[0] - self._prompt_tokens, until[1] - self._cost
        if tokens <= 0 or cost <= 0:
            return
        end, scoring = sequence.target, sequence.first_output < sequence.target - 1
        if not rules.whole_spans:
            each = rules.costs.span(work.end, 2, 2 * scoring) - rules.costs.span(work.end, 1, scoring)
            end = min(end, work.end + int(min(tokens, cost / each + 1)), work.start + rules.longest_span)
            end = min([end, *(position for position in sequence.saves if position > work.start)])
        if end > work.end:
            self._cost += rules.costs.span(work.end, end - work.end, scoring * (end - work.end))
            self._prompt_tokens += end - work.end
            self.planned[sequence], work.end, sequence.call.served_at = work, end, self.steps + 1
            if self.caches:
                self.pool.share(sequence.table, sequence.tokens, end, promised=True)

    def _plan_drafts(self, replies: list[S], budget: float) -> None:
        """A draft grows while its next token is likely to raise the step's tokens a second."""
        costs, states = self.rules.costs, self.pool.states
        expected, time = float(len(replies)), self._cost + self.pace.overhead
        for sequence in replies:
            each = costs.span(sequence.target, 2, 2) - costs.span(sequence.target, 1, 1)
            if each * expected > 0.9 * time or (self.rules.recurrent and not (states and states.available)):
                continue
            chance = reached = sequence.guess()
            length = 0
            while length < LONGEST_DRAFT and reached * time > each * expected and time + each < budget:
                length, expected, time, reached = length + 1, expected + reached, time + each, reached * chance
            length = min(length, self.pool.room_in(sequence.table, self.pages_wanted()) - sequence.target)
            if length > 0 and (draft := sequence.draft(length)):
                self.pool.grow(sequence.table, sequence.target + len(draft))
                work = self.planned[sequence]
                work.draft = draft
                self._cost += each * len(draft)
                if self.rules.recurrent and states:
                    work.copy = states.take()
                    self.copies.append(StateCopy(sequence.table.state, work.copy, work.start))

    def _step(self) -> Step:
        spans, after, states = [], list[Copy](), self.pool.states
        for sequence, work in self.planned.items():
            if work.start < work.end:
                spans.append(sequence.span(work.start, work.end, work.draft))
                if work.end in sequence.saves and not work.draft and states and states.available:
                    work.copy = states.take()
                    after.append(StateCopy(sequence.table.state, work.copy, work.end))
        before, self.copies = self.copies, []
        return Step(spans, before, after)

    def _take_back(self, sequence: S, work: Work) -> int:
        """How many tokens stay computed after a draft. A recurrent state that went too far returns to its copy."""
        accepted, table = 0, sequence.table
        for drafted, drawn in zip(work.draft, sequence.tokens[work.end :], strict=False):
            if drafted != drawn:
                break
            accepted += 1
        self.drafted_tokens += len(work.draft)
        self.accepted_tokens += accepted
        self.computed_tokens += accepted
        computed = work.end + accepted
        if work.copy >= 0 and self.pool.states:
            if accepted < len(work.draft):
                table.state, work.copy, computed = work.copy, table.state, work.start
            self.pool.states.free(work.copy)
        self.pool.shrink(table, max(sequence.target, computed))
        return computed


def _same_page(one: Sequence, other: Sequence, end: int) -> bool:
    return one.tokens[end - PAGE_TOKENS : end] == other.tokens[end - PAGE_TOKENS : end]


def _agree(one: Sequence, other: Sequence, end: int) -> bool:
    return _same_page(one, other, end) and one.tokens[:end] == other.tokens[:end]
