"""How long a client goes on trying."""

import asyncio
import logging
import math
import time

from baton.rollouts.errors import DiskFull, TimedOut

log = logging.getLogger(__name__)

RESTART_SECONDS = 120  # for so long a call waits for a part of a durable queue to come back
_ATTEMPTS = 3
_PAUSE_SECONDS = 0.3  # the ledger notices a dead unit within that


class Retries:
    """For one call. What a queue in memory has lost does not come back, so it gets only a few attempts."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._room_by = time.monotonic() + (math.inf if timeout is None else timeout)
        self._back_by = math.inf
        self._failures = 0
        self._warned = False

    async def after(self, error: Exception, durable: bool) -> None:
        """Returns when it is time for another attempt, or raises."""
        now = time.monotonic()
        if isinstance(error, DiskFull):
            if now >= self._room_by:
                waited = f"after {self._timeout:g} s: " if self._timeout else ""
                raise TimedOut(waited + error.message) from None
            if not self._warned:
                log.warning("%s; waiting for room", error.message)
            self._warned = True
            await asyncio.sleep(min(_PAUSE_SECONDS, self._room_by - now))
            return
        self._failures += 1
        self._back_by = min(self._back_by, now + RESTART_SECONDS)
        if now >= self._back_by if durable else self._failures >= _ATTEMPTS:
            raise error
        if durable:
            await asyncio.sleep(_PAUSE_SECONDS)
