"""Who holds which state, and which idle states are kept for the prefix that they have seen. Integers only."""

import heapq
from collections import OrderedDict

# Saved states would fill the memory in time. Those beyond this count go even while others are free.
MOST_SAVED = 64

Saved = dict[tuple[int, ...], int]  # at one page of the prefix tree: states, by the tokens seen beyond that page


class StatePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size))  # a heap: low ones go first, so memory is touched only as far as it is needed
        self._saved: OrderedDict[int, tuple[Saved, tuple[int, ...]]] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._saved)

    def take(self) -> int:
        """One must be available."""
        if not self._free:
            self._forget(next(iter(self._saved)))
        return heapq.heappop(self._free)

    def free(self, state: int) -> None:
        heapq.heappush(self._free, state)

    def save(self, state: int, place: Saved, tail: tuple[int, ...], likely: bool = True) -> None:
        """One that is not `likely` to be asked for is the first to go."""
        if tail in place:
            self.free(state)
            self.touch(place[tail])
            return
        if len(self._saved) >= MOST_SAVED:
            self._forget(next(iter(self._saved)))
        place[tail], self._saved[state] = state, (place, tail)
        self._saved.move_to_end(state, last=likely)

    def touch(self, state: int) -> None:
        self._saved.move_to_end(state)

    def forget(self, place: Saved) -> None:
        for state in list(place.values()):
            self._forget(state)

    def audit(self, held: list[int]) -> None:
        if sorted([*self._free, *self._saved, *held]) != list(range(self.size)):
            raise RuntimeError("a state was lost or given out twice")

    def _forget(self, state: int) -> None:
        place, tail = self._saved.pop(state)
        del place[tail]
        self.free(state)
