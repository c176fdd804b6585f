"""Which tokens the next step computes: `step = plan()`, `set_wants()`, the backend runs it, and `commit`.

A step may be planned ahead, while the one before is under way. That one's `commit` then comes before `set_wants`.
"""

import math
from collections import deque
from typing import Generic

from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.step import Copy, Outcome, StateCopy, Step
from baton.engine.admission import Admission
from baton.engine.fairness import first_served, take_turns
from baton.engine.pace import Pace
from baton.engine.plan import Plan, StepRules, Work
from baton.engine.pool import PagePool
from baton.engine.sequence import ClientCall, S, Sequence

LONGEST_DRAFT = 23


class Scheduler(Admission[S], Generic[S]):
    """A step gives each reply its next token and prompts a share, within a budget. Room that is left goes to drafts."""

    def __init__(self, pool: PagePool, rules: StepRules) -> None:
        super().__init__(pool, rules.max_running, caches=not rules.whole_spans)
        self.rules = rules
        self.pace = Pace()
        self.latest = Plan[S]()
        self.steps = self.computed_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self._uncommitted: deque[Plan[S]] = deque()

    @property
    def may_plan_ahead(self) -> bool:
        """A draft follows tokens that are known, and a recurrent state cannot take back a token too many.

        A preemption drops work that is under way, so one in every step could keep all from advancing.
        """
        return not (self.latest.wants_drafts or self.rules.recurrent or self.latest.preempted)

    def plan(self, start_new: bool = True) -> Step | None:
        """None if there is nothing to do."""
        self.latest = plan = Plan[S](self.latest.number + 1, ahead=bool(self._uncommitted))
        if plan.ahead:
            self._anticipate(self._uncommitted[0])
        preemptions = self.preemptions
        self.grow()
        if newcomer := self.make_room(start_new):
            plan.works[newcomer] = Work(newcomer.computed, newcomer.computed)
        plan.preempted = self.preemptions > preemptions
        replies, reading = list[S](), list[S]()
        for sequence in self.running:
            if (left := sequence.target - sequence.computed) > 0:
                (plan.unready if not sequence.ready() else replies if left == 1 else reading).append(sequence)
        budget = self.pace.budget(shared=len(self.running) + self.waiting > 1)
        all_served = self._plan_replies(replies, budget)
        if reading or self.waiting:
            share = max(budget - plan.cost, budget / 2) if self.rules.paced else math.inf
            self._plan_prompts(reading, share, start_new)
        if self.rules.speculate and replies and all_served and not plan.prompt_tokens:
            self._plan_drafts(replies, budget)
        return self._step() if plan.works else None

    def set_wants(self) -> None:
        """Of the latest step's spans. One that was planned ahead may have lost its sequence, or lack a mask."""
        ahead = self.latest.ahead
        for sequence, work, span in self.latest.parts:
            if ahead and (work.dropped or not sequence.ready()):
                work.dropped = True
            else:
                sequence.set_wants(span, work.draft)

    def commit(self, outcomes: list[Outcome], seconds: float) -> Plan[S]:
        """Of the oldest step. Pages and states are shared only now, once it is known which tokens were accepted."""
        plan, pool, tokens = self._uncommitted.popleft(), self.pool, 0
        self.steps += 1
        pool.settle()
        self.pace.observe(plan.cost, seconds, has_prompts=plan.prompt_tokens > 0)
        for (sequence, work, _), outcome in zip(plan.parts, outcomes, strict=True):
            if work.dropped:
                if work.copy >= 0 and pool.states:
                    pool.states.free(work.copy)
                continue
            sequence.absorb(outcome, work.draft)
            tokens += work.end - work.start
            table = sequence.table
            table.state_tokens = sequence.computed = end = self._take_back(sequence, work) if work.draft else work.end
            if end // PAGE_TOKENS > table.shared and self.caches:
                pool.share(table, sequence.tokens, end)
            if work.copy >= 0 and not work.draft:
                pool.save_state(work.copy, table, sequence.tokens, end, sequence.saves[end])
        self.computed_tokens += tokens
        return plan

    def _anticipate(self, running: Plan[S]) -> None:
        """Count its tokens as computed, and those that it draws as known. Its commit puts that right."""
        for sequence, work, _ in running.parts:
            if not work.dropped:
                sequence.computed = end = work.end
                if end == sequence.target < sequence.final_target:
                    sequence.target = end + 1

    def _stop(self, sequence: S) -> None:
        """It keeps only what was committed."""
        for plan in self._uncommitted:
            if (work := plan.works.get(sequence)) and not work.dropped:
                work.dropped, sequence.computed = True, min(sequence.computed, work.start)
                sequence.target = min(sequence.target, len(sequence.tokens))
        super()._stop(sequence)

    def _plan_replies(self, replies: list[S], budget: float) -> bool:
        """Whether all fit. Otherwise they take turns."""
        plan, span_cost, served = self.latest, self.rules.costs.span, replies
        if replies:
            plan.cost = len(replies) * span_cost(sum([each.computed for each in replies]) / len(replies), 1, 1)
        if crowded := plan.cost > budget:
            plan.cost, served = 0.0, []
            for sequence in take_turns(replies):
                if plan.cost >= budget:
                    break
                plan.cost += span_cost(sequence.computed, 1, 1)
                served.append(sequence)
        works, number = plan.works, plan.number
        for sequence in served:
            works[sequence], sequence.served_at = Work(sequence.computed, sequence.target), number
        return not crowded

    def _plan_prompts(self, reading: list[S], budget: float, start_new: bool) -> None:
        """A few calls get equal shares, and what they leave goes to the others, shortest first."""
        plan, begun = self.latest, dict[ClientCall, list[S]]()
        for sequence in reading:
            begun.setdefault(sequence.call, []).append(sequence)
        unread = {call: call.waiting_tokens for call in self.admissible(start_new)}
        for call, sequences in begun.items():
            unread[call] = call.waiting_tokens + sum(sequence.target - sequence.computed for sequence in sequences)
        favoured = first_served(unread, self.running)
        tokens, limit = self.rules.step_tokens, plan.cost + budget
        parts = max(1, min(len(favoured), int(min(tokens, budget)) // PAGE_TOKENS))
        shares = [(call, parts) for call in favoured]
        shares += [(call, 1) for call in sorted(unread, key=lambda call: (call.priority, unread[call], call.arrival))]
        for call, part in shares:
            if plan.prompt_tokens >= tokens or plan.cost >= limit:
                break
            until = min(tokens, plan.prompt_tokens + tokens // part), min(limit, plan.cost + budget / part)
            self._serve(call, begun.setdefault(call, []), reading, until, start_new)

    def _serve(
        self, call: ClientCall, begun: list[S], reading: list[S], until: tuple[int, float], start_new: bool
    ) -> None:
        """A call's prompts go in order. One that would repeat another's next tokens lends that one its turn."""
        plan = self.latest
        for sequence in begun:
            self._assign(sequence, until)
        while call.waiting and plan.prompt_tokens < until[0] and plan.cost < until[1]:
            sequence = next(iter(call.waiting))
            if not self.may_admit(sequence, start_new):
                return
            if leader := self._leader_of(sequence, reading):
                self._assign(leader, until)
                if self._leader_of(sequence, reading):
                    return
            elif self.admit(sequence):
                plan.works[sequence] = Work(sequence.computed, sequence.computed)
                if not sequence.ready():
                    plan.unready.append(sequence)
                    return
                begun.append(sequence)
                reading.append(sequence)
                self._assign(sequence, until)
            else:
                return

    def _leader_of(self, sequence: S, reading: list[S]) -> S | None:
        """One that is about to compute more of this one's prefix. It is told to save its state there."""
        for other in reading:
            work = None if self.pool.states else self.latest.works.get(other)  # a state is shared only after its step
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
        rules, plan = self.rules, self.latest
        work = plan.works.get(sequence) or Work(sequence.computed, sequence.computed)
        tokens, cost = until[0] - plan.prompt_tokens, until[1] - plan.cost
        if tokens <= 0 or cost <= 0:
            return
        end, scoring = sequence.target, sequence.first_output < sequence.target - 1
        if not rules.whole_spans:
            each = rules.costs.span(work.end, 2, 2 * scoring) - rules.costs.span(work.end, 1, scoring)
            end = min(end, work.end + int(min(tokens, cost / each + 1)), work.start + rules.longest_span)
            end = min([end, *(position for position in sequence.saves if position > work.start)])
        if end > work.end:
            plan.cost += rules.costs.span(work.end, end - work.end, scoring * (end - work.end))
            plan.prompt_tokens += end - work.end
            plan.works[sequence], work.end, sequence.call.served_at = work, end, plan.number
            if self.caches:
                self.pool.share(sequence.table, sequence.tokens, end, promised=True)

    def _plan_drafts(self, replies: list[S], budget: float) -> None:
        """A draft grows while its next token is likely to raise the step's tokens a second.

        A step that is planned ahead gets none. If it would have, the next one waits for its tokens.
        """
        plan, costs, states = self.latest, self.rules.costs, self.pool.states
        expected, time = float(len(replies)), plan.cost + self.pace.overhead
        first, by_position = costs.span(0, 2, 2) - costs.span(0, 1, 1), costs.attend
        for sequence in replies:
            each = first + by_position * sequence.target
            if each * expected > 0.9 * time or (self.rules.recurrent and not (states and states.available)):
                continue
            chance = reached = sequence.guess()
            length = 0
            while length < LONGEST_DRAFT and reached * time > each * expected and time + each < budget:
                length, expected, time, reached = length + 1, expected + reached, time + each, reached * chance
            if length:
                length = min(length, self.pool.room_in(sequence.table, self.pages_wanted()) - sequence.target)
                plan.wants_drafts |= length > 0
            if length > 0 and not plan.ahead and (draft := sequence.draft(length)):
                self.pool.grow(sequence.table, sequence.target + len(draft))
                work = plan.works[sequence]
                work.draft = draft
                plan.cost += each * len(draft)
                if self.rules.recurrent and states:
                    work.copy = states.take()
                    self.copies.append(StateCopy(sequence.table.state, work.copy, work.start))

    def _step(self) -> Step:
        plan, after, states = self.latest, list[Copy](), self.pool.states
        plan.parts = [
            (sequence, work, sequence.span(work.start, work.end, work.draft))
            for sequence, work in plan.works.items()
            if work.start < work.end
        ]
        for sequence, work, _ in plan.parts if states else ():
            if work.end in sequence.saves and not work.draft and states and states.available:
                work.copy = states.take()
                after.append(StateCopy(sequence.table.state, work.copy, work.end))
        before, self.copies = self.copies, []
        self._uncommitted.append(plan)
        return Step([span for _, _, span in plan.parts], before, after)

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
