"""How models mark their reasoning, and how much of it a template can be asked for."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

# "begun": the prompt ends inside a thought. "forbidden": the model could begin one, and must not.
Thinking = Literal["never", "maybe", "begun", "forbidden"]
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
NO_EFFORT = "none"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # clients send, and templates read, one or another


@dataclass(frozen=True)
class Thought:
    """Each marker is a run of pieces, of which some are tokens of their own."""

    opening_pieces: tuple[str, ...]
    closing_pieces: tuple[str, ...]
    after_opening: str = ""
    after_closing: str = ""

    @property
    def opening(self) -> str:
        return "".join(self.opening_pieces)

    @property
    def closing(self) -> str:
        return "".join(self.closing_pieces)

    def state_after(self, prompt: str) -> Thinking:
        end = prompt[-128:].rstrip()
        return "begun" if end.endswith(self.opening) else "never" if end.endswith(self.closing) else "maybe"


THINK_TAGS = Thought(("<think>",), ("</think>",), "\n", "\n\n")


def nearest_effort(effort: str, accepted: Collection[str]) -> str | None:
    """The higher of two that are as near. None for a word that is not known, which leaves the template's default."""
    if effort in accepted:
        return effort
    if effort != NO_EFFORT and effort not in EFFORTS:
        return None
    wanted = EFFORTS.index(effort) if effort in EFFORTS else 0
    known = [word for word in reversed(EFFORTS) if word in accepted]
    return min(known, key=lambda word: abs(EFFORTS.index(word) - wanted), default=None)
