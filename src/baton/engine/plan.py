"""What a step may hold, and the scheduler's record of one step, from its planning to its commit."""

from dataclasses import dataclass, field
from typing import Generic

from msgspec import Struct

from baton.backends.step import Span
from baton.engine.pace import Costs
from baton.engine.sequence import Draft, S


@dataclass(frozen=True)
class StepRules:
    """What the settings and the model allow of a step."""

    step_tokens: int  # of prompts
    max_running: int
    paced: bool = False  # prompts are also held to the step's budget
    speculate: bool = False
    costs: Costs = field(default_factory=Costs)
    longest_span: int = 1 << 30
    whole_spans: bool = False  # an encoder's cannot be cut, and nothing of them is cached
    recurrent: bool = False  # a draft is taken back by returning to a copy of the state


class Work(Struct, gc=False):
    """A sequence's part in a step: positions [start, end), and a draft. It may be empty, and then has no span."""

    start: int
    end: int
    draft: Draft = ()
    copy: int = -1  # a state: the sequence's own before a draft, or after a prompt's tokens, to be saved
    dropped: bool = False  # the step computes it for nothing. Its slots lie beyond all that anyone reads


@dataclass(slots=True)
class Plan(Generic[S]):
    number: int = 0
    ahead: bool = False  # made while the step before was under way
    works: dict[S, Work] = field(default_factory=dict)
    unready: list[S] = field(default_factory=list)
    parts: list[tuple[S, Work, Span]] = field(default_factory=list)  # of the works that are not empty
    cost: float = 0.0
    prompt_tokens: int = 0
    wants_drafts: bool = False
    preempted: bool = False  # someone, to make its room
