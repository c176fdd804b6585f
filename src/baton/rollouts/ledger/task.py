"""One task's progress through a partition."""

from collections import deque
from collections.abc import Callable

from baton.rollouts.ledger.rowset import RowSet
from baton.rollouts.messages import Take, TaskStatus


class TaskProgress:
    """A row is open, dealt to a rank that has not yet asked for it, leased, or (in none of these sets) consumed."""

    def __init__(self, rows: RowSet) -> None:
        self.open = rows
        self.dealt = RowSet()
        self._leased = RowSet()
        self._hands: dict[int, deque[list[int]]] = {}  # by rank
        self._terms: tuple[object, ...] = ()  # under which the hands were dealt

    def lease(self, take: Take, deal: Callable[[], list[list[int]] | None]) -> list[int] | None:
        if _terms(take) != self._terms:  # say the trainer came back with fewer ranks: no hand may be stranded
            self.open.add(self.dealt)
            self.dealt, self._hands, self._terms = RowSet(), {}, _terms(take)
        if not self._hands.get(take.rank):
            hands = deal()
            if hands is None:
                return None
            for rank, hand in enumerate(hands):
                self._hands.setdefault(rank, deque()).append(hand)
                _move(hand, self.open, self.dealt)
        rows = self._hands[take.rank].popleft()
        _move(rows, self.dealt, self._leased)
        return rows

    def acknowledge(self, rows: list[int]) -> None:
        self._leased.discard(RowSet(rows))

    def give_back(self, take: Take, rows: list[int]) -> None:
        """A whole hand waits for its rank to return, so that the ranks stay in step."""
        remaining = [row for row in rows if row in self._leased]
        if take.ranks > 1 and remaining == rows and _terms(take) == self._terms:
            self._hands.setdefault(take.rank, deque()).appendleft(rows)
            _move(rows, self._leased, self.dealt)
        else:
            _move(remaining, self._leased, self.open)

    def forget(self, gone: RowSet) -> None:
        for hands in self._hands.values():
            for broken in [hand for hand in hands if any(row in gone for row in hand)]:
                hands.remove(broken)
                _move(broken, self.dealt, self.open)
        self.open.discard(gone)
        self._leased.discard(gone)

    def consumed(self, rows: RowSet) -> RowSet:
        consumed = rows.copy()
        for others in (self.open, self.dealt, self._leased):
            consumed.discard(others)
        return consumed

    def status(self, rows: int) -> TaskStatus:
        waiting, leased = len(self.open) + len(self.dealt), len(self._leased)
        return TaskStatus(waiting, leased, rows - waiting - leased)


def _terms(take: Take) -> tuple[object, ...]:
    return frozenset(take.fields), take.size, take.group, take.sampler, take.ranks


def _move(rows: list[int], source: RowSet, target: RowSet) -> None:
    moved = RowSet(rows)
    source.discard(moved)
    target.add(moved)
