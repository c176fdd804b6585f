"""When a put fits.

New rows leave the headroom free. Each further put to a row may use more of it than the put before: by default the
queue fills to 40% with new rows, then to 80%, 85%, 90%, 95% and 100%. So a stage that runs ahead stops before it has
taken the room of the stages behind it, the oldest rows get finished and cleared, and the pipeline keeps moving.
"""

from dataclasses import dataclass

from baton.request.errors import TooLarge

_TWELFTHS_LEFT = (12, 4, 3, 2, 1, 0)  # of the headroom, by how many puts the rows have had


@dataclass(frozen=True)
class Capacity:
    size: int
    headroom: float = 0.6

    def limit(self, earlier_puts: int) -> int:
        return self.size - round(self.size * self.headroom * _TWELFTHS_LEFT[min(earlier_puts, 5)] / 12)

    def fits(self, used: int, size: int, earlier_puts: int, own: int) -> bool:
        """`own` is what the put's rows hold already. With nothing else in the queue, there is nothing to wait for."""
        if own + size > self.size:
            held = f", on rows that hold {own:,} already," if own else ""
            raise TooLarge(f"a put of {size:,} bytes{held} can never fit the queue's capacity of {self.size:,} bytes")
        return used == own or used + size <= self.limit(earlier_puts)
