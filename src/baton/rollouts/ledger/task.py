"""One task's progress through a partition."""

from collections import deque

from baton.rollouts.ledger.changes import DealTerms
from baton.rollouts.ledger.rowset import RowSet
from baton.rollouts.messages import TaskStatus


class TaskProgress:
    """A row is open, dealt to a rank that has not yet asked for it, leased, or (in none of these sets) consumed."""

    def __init__(self, rows: RowSet) -> None:
        self.open = rows
        self.dealt = RowSet()
        self._leased = RowSet()
        self._hands: dict[int, deque[list[int]]] = {}  # by rank
        self.terms: DealTerms | None = None  # under which the hands were dealt

    def change_terms(self, terms: DealTerms) -> None:
        """Say the trainer came back with fewer ranks: no hand may be stranded."""
        self.open.add(self.dealt)
        self.dealt, self._hands, self.terms = RowSet(), {}, terms

    def has_hand(self, rank: int) -> bool:
        return bool(self._hands.get(rank))

    def lease(self, rank: int, dealt: list[list[int]]) -> list[int]:
        """Add a new hand for each rank, if any were dealt, and lease this rank's oldest."""
        for other, hand in enumerate(dealt):
            self._add_hand(other, hand)
        rows = self._hands[rank].popleft()
        _move(rows, self.dealt, self._leased)
        return rows

    def acknowledge(self, rows: list[int]) -> None:
        self._leased.discard(RowSet(rows))

    def give_back(self, terms: DealTerms | None, rank: int, rows: list[int]) -> None:
        """A whole hand waits for its rank to return, so that the ranks stay in step."""
        remaining = [row for row in rows if row in self._leased]
        if terms and terms.ranks > 1 and remaining == rows and terms == self.terms:
            self._hands.setdefault(rank, deque()).appendleft(rows)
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

    def waiting_hands(self) -> dict[int, list[list[int]]]:
        return {rank: list(hands) for rank, hands in self._hands.items() if hands}

    def restore(self, terms: DealTerms | None, waiting_hands: dict[int, list[list[int]]]) -> None:
        self.terms = terms
        for rank, hands in waiting_hands.items():
            for hand in hands:
                self._add_hand(rank, hand)

    def mark_leased(self, rows: list[int]) -> None:
        _move(rows, self.open, self._leased)

    def _add_hand(self, rank: int, hand: list[int]) -> None:
        self._hands.setdefault(rank, deque()).append(hand)
        _move(hand, self.open, self.dealt)


def _move(rows: list[int], source: RowSet, target: RowSet) -> None:
    moved = RowSet(rows)
    source.discard(moved)
    target.add(moved)
