"""Masks are computed on an engine's step loop. This bounds their time in a step, and in a client's request."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakMethod, WeakValueDictionary

from baton.guides.rota import Owner, Rota
from baton.request.errors import InvalidRequest

SECONDS_PER_STEP = 0.1  # by the clock, since that is what other streams wait
# The choices of a request may together take this much CPU time a token, plus a reserve that refills.
SECONDS_PER_MASK = 0.02
RESERVE_SECONDS = 1.0


class StepBudget:
    """For the step loop's thread alone. It changes when a mask is computed, and never what the mask is."""

    def __init__(self) -> None:
        self.spent = 0.0
        self._accounts: WeakValueDictionary[Owner, Account] = WeakValueDictionary()
        self._waiting: Rota[WeakMethod[Callable[[], None]]] = Rota()

    @property
    def has_time(self) -> bool:
        return self.spent < SECONDS_PER_STEP

    def account(self, owner: Owner) -> "Account":
        return self._accounts.setdefault(owner, Account(self, owner))

    def put_off(self, owner: Owner, compute: Callable[[], None]) -> None:
        self._waiting.put(owner, WeakMethod(compute))  # weak, so that a request that has ended costs nothing

    def new_step(self) -> None:
        """The masks that were put off come first, in turns."""
        self.spent = 0.0
        while self._waiting and self.has_time:
            if compute := self._waiting.take()():
                compute()


class Account:
    """Shared by the choices of one request."""

    def __init__(self, step: StepBudget, owner: Owner) -> None:
        self.step, self.owner = step, owner
        self._reserve = RESERVE_SECONDS

    @contextmanager
    def charged(self) -> Iterator[None]:
        """Around one mask. Raises once masks are persistently slow, as those of an ambiguous grammar become."""
        self._raise_if_spent()
        began, cpu_began = time.perf_counter(), time.thread_time()
        try:
            yield
        finally:
            self.step.spent += time.perf_counter() - began
        self._reserve = min(RESERVE_SECONDS, self._reserve + SECONDS_PER_MASK - (time.thread_time() - cpu_began))
        self._raise_if_spent()

    def _raise_if_spent(self) -> None:
        if self._reserve < 0:
            limit = f"{SECONDS_PER_MASK * 1000:g} ms a token"
            raise InvalidRequest(f"the guide cannot go on: it takes more than {limit}; is the grammar ambiguous?")
