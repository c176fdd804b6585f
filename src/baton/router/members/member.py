"""What engines and upstreams have in common: permits, health checks, ejection and return."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

from baton.request.errors import BatonError
from baton.router.settings import RouterSettings

log = logging.getLogger("baton.router")

# Only a member that is "up" gets requests. One that is "behind" lacks the fleet's weights, and the server of one
# that is "unloaded" loads the model on first use.
State = Literal["starting", "up", "behind", "draining", "unloaded", "down"]


class Member(ABC):
    """A server that takes requests."""

    def __init__(self, name: str, settings: RouterSettings, restarts: bool = False) -> None:
        self.name = name
        self.state: State = "starting"
        self.trouble = ""  # why it is not up
        self.active = 0  # permits held
        self.last_picked = 0  # grows with every pick in the fleet, so the smallest has waited longest
        self.leaving = False  # removed from the fleet, and only finishing what it has
        self.on_change: Callable[[], object] = lambda: None
        self._settings = settings
        self._outage: State = "starting" if restarts else "down"
        self._check_now = asyncio.Event()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} {self.state}>"

    @property
    @abstractmethod
    def model_names(self) -> list[str]: ...

    @property
    def load(self) -> int:
        """Requests in progress."""
        return self.active

    @property
    def has_room(self) -> bool:
        """Whether a pick would get it at once."""
        limit = self._settings.max_conns
        return self.state == "up" and (limit is None or self.active < limit)

    @property
    def idle(self) -> bool:
        """Whether no request of this router needs it."""
        return not self.active

    def worth_waiting_for(self, patient: bool) -> bool:
        """Whether a new request should queue for it. One that is not `patient` has other places to try."""
        return self.state == "up" or (patient and self.state == "starting")

    def check_now(self) -> None:
        self._check_now.set()

    def set_leaving(self, leaving: bool) -> None:
        self.leaving = leaving
        self._set_state(self.state, self.trouble)
        self._check_now.set()

    async def watch(self) -> None:
        """Check its health until cancelled."""
        while True:
            self._check_now.clear()
            await self._check()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._settings.health_interval):
                    await self._check_now.wait()

    def suspect(self, trouble: str) -> None:
        """A request has failed on it: send no more until a health check has passed."""
        self._set_state(self._outage, trouble)
        self._check_now.set()

    async def _check(self) -> None:
        try:
            async with asyncio.timeout(self._settings.health_timeout):
                await self._probe()
        except TimeoutError:
            self._fell_silent()
        except BatonError as error:
            self._eject(error.message)
        except Exception as error:  # whatever it is, the checks must go on, or the member's state would never change
            self._eject(f"the health check of {self.name} failed: {type(error).__name__}: {error}")

    def _fell_silent(self) -> None:
        self._eject(f"{self.name} has not answered for {self._settings.health_timeout:g} s")

    def _eject(self, trouble: str) -> None:
        self._set_state(self._outage, trouble)

    def _set_state(self, state: State, trouble: str = "") -> None:
        if self.leaving and state in ("up", "behind"):
            state = "draining"
        if trouble and trouble != self.trouble:
            log.warning("%s is out of service: %s", self.name, trouble)
        elif self.trouble and not trouble:
            log.info("%s is back", self.name)
        self.trouble = trouble
        if state != self.state:
            self.state = state
            self.on_change()

    @abstractmethod
    async def _probe(self) -> None:
        """Ask how it is and set the state, or raise a `BatonError`."""

    @abstractmethod
    async def close(self) -> None: ...
