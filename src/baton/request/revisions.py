"""What is changed in an engine while it runs, in a form that lets any two parties agree on which is newer.

A stamp is the time of a change in nanoseconds, raised above the last stamp that its maker knew. 0 is "as started".
"""

import time
from typing import Literal

from msgspec import Struct

from baton.request.errors import Conflict

EngineState = Literal["serving", "paused", "draining"]

WEIGHTS = ""  # among the names of a model's adapters, the model's own weights


class Revision(Struct, frozen=True):
    """One content of a model's weights, or of one of its adapters."""

    stamp: int
    version: int | None  # what replies state; an adapter without one has its model's
    content: str  # a hash; empty for an adapter that was unloaded
    path: str = ""  # where it was loaded from, unless it was uploaded

    def newer_than(self, other: "Revision | None") -> bool:
        return other is None or (self.stamp, self.content) > (other.stamp, other.content)

    def satisfies(self, wanted: "Revision") -> bool:
        """Stamps may differ for equal weights, since a trainer can send them to each server itself."""
        return (self.version, self.content) == (wanted.version, wanted.content) or self.newer_than(wanted)


class Hold(Struct, frozen=True):
    """The last pause, drain or resume."""

    state: EngineState = "serving"
    finish_running: bool = True
    stamp: int = 0


class UpdateLost(Conflict):
    """This engine is no part of the update: it restarted meanwhile, was behind, or another update came between."""

    code = "update_lost"


def stamp_after(last: int) -> int:
    return max(time.time_ns(), last + 1)
