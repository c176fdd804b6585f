"""The hand-off's threads, and how they and the step loop wake each other."""

import math
from collections.abc import Callable
from threading import Thread

from baton.wire.sockets import Bell


class Alarm:
    """Ends a `baton.wire.wait` from any thread. Clear it first, and then look at what it may be about."""

    def __init__(self) -> None:
        self._bell, self._rung = Bell(), False
        self.descriptors = [self._bell.descriptor]

    def ring(self) -> None:
        self._rung = True
        self._bell.ring()

    def clear(self) -> None:
        self._rung = False
        self._bell.clear()

    def due(self) -> float:
        return 0.0 if self._rung else math.inf

    def close(self) -> None:
        self._bell.close()


class Background:
    """Calls `turn` again and again on a thread. A turn that sleeps must wake with `alarm`."""

    def __init__(self, name: str, turn: Callable[[Alarm], None]) -> None:
        self.alarm = Alarm()
        self._turn = turn
        self._stopping = False
        self._error: BaseException | None = None
        self._thread = Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def check(self) -> None:
        """A bug on the thread ends the engine, as it would on the step loop."""
        if self._error:
            raise self._error

    def stop(self) -> None:
        self._stopping = True
        self.alarm.ring()
        self._thread.join()
        self.alarm.close()

    def _run(self) -> None:
        try:
            while True:
                self.alarm.clear()
                if self._stopping:
                    return
                self._turn(self.alarm)
        except BaseException as error:
            self._error = error
