"""When a put fits.

New rows may fill half of the capacity. Each further put to a row may fill three quarters of what the put before it
had to leave free: up to 7/8, then 31/32, and so on. So a stage that runs ahead stops before it has taken the room of
the stages behind it, the oldest rows get finished and cleared, and the pipeline cannot deadlock.
"""

from baton.request.errors import TooLarge


def limit(capacity: int, earlier_puts: int) -> int:
    return capacity - (capacity >> (1 + 2 * earlier_puts))


def fits(capacity: int, used: int, size: int, earlier_puts: int, own: int) -> bool:
    """`own` is what the put's rows hold already. With nothing else in the queue, there is nothing to wait for."""
    if own + size > capacity:
        held = f", on rows that hold {own:,} already," if own else ""
        raise TooLarge(f"a put of {size:,} bytes{held} can never fit the queue's capacity of {capacity:,} bytes")
    return used == own or used + size <= limit(capacity, earlier_puts)
