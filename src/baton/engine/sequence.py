"""What the scheduler knows of a piece of work. There are no phases: a sequence has tokens known and tokens computed."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from baton.backends.step import UNREAD, Outcome, Span
from baton.engine.pool import PageTable

S = TypeVar("S", bound="Sequence")
Draft = tuple[int, ...]

_arrivals = itertools.count()


@dataclass(slots=True, eq=False)
class ClientCall:
    """The sequences of one client request: its choices, over all its prompts."""

    client: str
    priority: int  # lower goes first, among the client's own prompts
    arrival: int
    waiting: OrderedDict[Any, int] = field(default_factory=OrderedDict)  # and their lengths; preempted ones first
    waiting_tokens: int = 0
    running: int = 0
    served_at: int = 0  # the last step that computed part of a prompt


class Sequence:
    """Its owner appends to `tokens`, and keeps the targets and `first_output`. The rest is the scheduler's."""

    # Python keeps the attributes of an object with more than 30 in a dictionary, and each step reads these often.
    __slots__ = (
        "adapter", "arrival", "cached", "call", "call_id", "client", "computed", "final_target", "first_output",
        "priority", "refused_with", "saves", "served_at", "table", "target", "tokens",
    )  # fmt: skip

    call: ClientCall  # from when it is added

    def __init__(self, tokens: list[int], call_id: Hashable = None, client: str = "", priority: int = 0) -> None:
        self.tokens = tokens
        self.target = len(tokens)  # how many tokens are to be computed
        self.final_target = 0  # the most that `target` can become through tokens that it draws
        self.first_output = len(tokens)  # tokens from this position on need logits, so no cache can supply them
        self.arrival = next(_arrivals)
        self.call_id, self.client, self.priority = self.arrival if call_id is None else call_id, client, priority
        self.adapter = ""
        self.computed = 0
        self.cached: int | None = None  # how many tokens the cache supplied; None until it first runs
        self.table = PageTable()
        self.served_at = 0  # the last step that gave it a reply's token
        self.refused_with = -1  # the room there was: saves matching its prefix again at every step
        self.saves: dict[int, bool] = {}  # where its state is to be saved, and whether it is likely to be asked for

    @property
    def reusable(self) -> int:
        """How many of its first tokens a cache could supply."""
        return min(self.first_output, self.target)

    def landmarks(self) -> list[int]:
        """Positions up to which other requests are likely to have the same tokens."""
        return []

    def ready(self) -> bool:
        """Whether it can take part in this step."""
        return True

    def guess(self) -> float:
        """The chance that each next token of a draft would be right."""
        return 0.0

    def draft(self, length: int) -> Draft:
        """At most that many tokens that may follow those known. The next span is for this draft."""
        return ()

    def span(self, start: int, end: int, draft: Draft) -> Span:
        """It wants nothing yet. Its one token is unknown if the step that draws it is still under way."""
        table, tokens = self.table, self.tokens[start:end] or [UNREAD]
        tokens += draft
        return Span(tokens, start, table.pages, 0, (), table.state, self.adapter, 0, self.arrival)

    def set_wants(self, span: Span, draft: Draft) -> None:
        """Once all earlier outcomes are absorbed. By itself a sequence wants nothing, and only fills the cache."""

    def absorb(self, outcome: Outcome, draft: Draft) -> None:
        """Take the outcome of its span."""
