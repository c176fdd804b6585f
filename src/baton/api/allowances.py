"""Each key's requests at once and tokens a minute. One process counts them, however many serve HTTP."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable

from msgspec import Struct

from baton.api.keys import ApiKey


class OverLimit(Struct, frozen=True):
    message: str
    retry_after: int  # seconds
    crowded: bool = False  # it passes as soon as another request ends


class Allowances:
    """A key's tokens come back evenly, up to a minute's worth. A request is charged at its end, and may leave a debt.

    Counts go by a key's name, so they outlive a change of its secret or its limits.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._open: defaultdict[str, set[Hashable]] = defaultdict(set)
        self._used: dict[str, tuple[float, float]] = {}  # tokens that had not come back, and when

    def admit(self, call: Hashable, key: ApiKey) -> OverLimit | None:
        if (limit := key.tokens_per_minute) and (used := self._used_now(key.name, limit)) >= limit:
            seconds = math.floor(60 * (used - limit) / limit) + 1
            message = f"The key `{key.name}` is past its limit of {limit} tokens a minute. Try again in {seconds} s."
            return OverLimit(message, seconds)
        if key.max_requests and len(self._open[key.name]) >= key.max_requests:
            return OverLimit(f"The key `{key.name}` is at its limit of {key.max_requests} requests at once.", 1, True)
        self._open[key.name].add(call)
        return None

    def settle(self, call: Hashable, key: ApiKey, tokens: int) -> None:
        self._open[key.name].discard(call)
        if key.tokens_per_minute:
            self._used[key.name] = self._used_now(key.name, key.tokens_per_minute) + tokens, self._clock()

    def _used_now(self, name: str, limit: int) -> float:
        now = self._clock()
        used, then = self._used.get(name, (0.0, now))
        return max(0.0, used - limit * (now - then) / 60)
