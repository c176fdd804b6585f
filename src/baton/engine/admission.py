"""Which sequences hold pages, and which wait for them."""

from collections.abc import Hashable
from operator import attrgetter
from typing import Generic

from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.step import Copy
from baton.engine.fairness import displaced_by, first_to_yield
from baton.engine.pool import PagePool, pages_for
from baton.engine.sequence import ClientCall, S

_SAVE_EVERY = 512  # tokens of a prompt, while states are to spare
_SHORTEST_SAVED = 2 * PAGE_TOKENS


class Admission(Generic[S]):
    def __init__(self, pool: PagePool, max_running: int, caches: bool) -> None:
        self.pool = pool
        self.max_running = min(max_running, pool.states.size) if pool.states else max_running
        self.caches = caches
        self.running: list[S] = []
        self.waiting = 0
        self.copies: list[Copy] = []  # due before the next step
        self.preemptions = self.cached_tokens = 0
        self._calls: dict[Hashable, ClientCall] = {}  # oldest first
        self._preempted: set[S] = set()
        self._blocked: S | None = None  # the oldest that found too few pages

    def add(self, sequence: S) -> None:
        if (call := self._calls.get(sequence.call_id)) is None:
            call = self._calls[sequence.call_id] = ClientCall(sequence.client, sequence.priority, sequence.arrival)
        sequence.call = call
        self._enqueue(sequence)

    def remove(self, sequence: S) -> None:
        """What it computed stays cached."""
        if (call := self._calls.get(sequence.call_id)) is None:
            return
        if sequence in call.waiting:
            self._dequeue(sequence)
        elif sequence in self.running:
            self._stop(sequence)
        if not call.waiting and not call.running:
            del self._calls[sequence.call_id]

    def preempt(self, sequence: S) -> None:
        """It will resume from its ids, with as much of its prefix as is still cached."""
        self._stop(sequence)
        sequence.computed = 0
        self._enqueue(sequence)
        sequence.call.waiting.move_to_end(sequence, last=False)
        self._preempted.add(sequence)
        self.preemptions += 1

    def under_way(self) -> bool:
        """Whether any sequence has begun and not ended."""
        return bool(self.running or self._preempted)

    def pages_wanted(self) -> int:
        """What must stay available for the running sequences to grow and for the next one to start."""
        first = next((next(iter(call.waiting)) for call in self._calls.values() if call.waiting), None)
        return len(self.running) + (pages_for(first.target) if first else 0)

    def grow(self) -> None:
        """Give each running sequence pages for its known tokens."""
        for sequence in [each for each in self.running if each.target > len(each.table.pages) * PAGE_TOKENS]:
            while sequence.table.pages and not self.pool.grow(sequence.table, sequence.target):
                self.preempt(first_to_yield(self.running))

    def make_room(self, start_new: bool) -> S | None:
        """Admit one newcomer at the expense of a call or a client that has filled the engine."""
        if not (self.waiting and start_new and (self._blocked or self._is_full())):
            return None
        shut_out = [call for call in self._calls.values() if not call.running]
        if not shut_out:
            return None
        clients = {sequence.call.client for sequence in self.running}
        call = min(shut_out, key=lambda call: (call.client in clients, call.priority, call.arrival))
        sequence: S = next(iter(call.waiting))
        owner = attrgetter("call" if call.client in clients else "client")
        youngest_first = sorted(self.running, key=attrgetter("arrival"), reverse=True)
        kept = {owner(each): len(each.table.pages) + 1 for each in youngest_first}  # each keeps its oldest sequence
        if pages_for(sequence.target) + sum(kept.values()) > self.pool.size:
            return None
        before = self.preemptions
        while victim := displaced_by(call, self.running):
            if not self._is_full() and self.admit(sequence):
                return sequence
            self.preempt(victim)
        return sequence if not self._is_full() and self.preemptions > before and self.admit(sequence) else None

    def admissible(self, start_new: bool) -> list[ClientCall]:
        """The calls whose next sequence may be tried in this step."""
        if not self.waiting or self._is_full():
            return []
        calls = (call for call in self._calls.values() if call.waiting)
        return [call for call in calls if self.may_admit(next(iter(call.waiting)), start_new)]

    def may_admit(self, sequence: S, start_new: bool) -> bool:
        """Others pass one that waits for pages only while it also waits for its elders, so it cannot starve."""
        if self._is_full() or not (start_new or sequence in self._preempted) or self._room() <= sequence.refused_with:
            return False
        blocked = self._blocked
        if blocked is None or sequence.arrival <= blocked.arrival or not (start_new or blocked in self._preempted):
            return True
        if sequence.call is blocked.call:  # it stands first in their queue, so that one waits for it
            return True
        return any(each.arrival < blocked.arrival for each in self.running)

    def admit(self, sequence: S) -> bool:
        """A page stays spare for each running sequence, so that an arrival is not preempted at once."""
        found = self.pool.acquire(
            sequence.table, sequence.tokens[: sequence.reusable], sequence.target, len(self.running)
        )
        if found is None:
            sequence.refused_with = self._room()
            if self._blocked is None or sequence.arrival < self._blocked.arrival:
                self._blocked = sequence
            return False
        self._dequeue(sequence)
        self.running.append(sequence)
        sequence.call.running += 1
        sequence.computed = found.tokens
        self.copies += found.copies
        if sequence.cached is None:
            sequence.cached = found.tokens
            self.cached_tokens += found.tokens
        if self.pool.states:
            likely = [position - position % PAGE_TOKENS for position in (found.matched, *sequence.landmarks())]
            saves = dict.fromkeys(range(0, sequence.target, _SAVE_EVERY), False) | dict.fromkeys(likely, True)
            sequence.saves = {at: saves[at] for at in saves if at >= max(found.tokens + PAGE_TOKENS, _SHORTEST_SAVED)}
        return True

    def _is_full(self) -> bool:
        return len(self.running) >= self.max_running or bool(self.pool.states and not self.pool.states.available)

    def _room(self) -> int:
        return max(0, self.pool.available - len(self.running))

    def _enqueue(self, sequence: S) -> None:
        sequence.call.waiting[sequence] = sequence.target
        sequence.call.waiting_tokens += sequence.target
        self.waiting += 1

    def _dequeue(self, sequence: S) -> None:
        sequence.call.waiting_tokens -= sequence.call.waiting.pop(sequence)
        sequence.refused_with = -1
        self.waiting -= 1
        self._preempted.discard(sequence)
        if self._blocked is sequence:
            self._blocked = None

    def _stop(self, sequence: S) -> None:
        self.running.remove(sequence)
        sequence.call.running -= 1
        self.pool.release(sequence.table, sequence.tokens, sequence.computed if self.caches else 0)
