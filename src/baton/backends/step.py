"""One step's input and output. They are plain data, so a step could be sent to another process, or planned ahead."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton.request.events import Logprob
from baton.request.generation import Sampling

UNREAD = -1  # as a span's only token: the last that its sequence drew in the step before, which may still be running


# Each step makes one of these two for each stream, and a `Struct` takes a third of a dataclass's time to make.
class Draw(Struct, gc=False):
    """How to choose, or only score, the token after one output row."""

    sampling: Sampling
    choice: int
    position: int  # of the token being chosen; the random number depends on (seed, choice, position) alone
    prompt: Sequence[int] = ()  # these two are read only for penalties
    output: Sequence[int] = ()
    mask: NDArray[np.int32] | None = None  # bit t % 32 of word t // 32 allows token t; missing words forbid
    given: int | None = None  # score this token instead of choosing one
    logprobs: int | None = None
    processed: bool = False  # logprobs are of the distribution that is drawn from, in which a given token is certain


class Span(Struct, gc=False):
    """Consecutive tokens of one sequence. Position p lives in pages[p // PAGE_TOKENS].

    It wants nothing (no outputs), or a draw for each of its last `outputs` rows (one to go on, several to verify a
    draft, given ones to score), or without draws those rows themselves: logits, or a pooled vector.

    In each layer, every span's keys and values are stored before any span attends, so a span may read a page that
    another span of the same step fills.
    """

    tokens: list[int]
    start: int  # position of tokens[0]
    pages: Sequence[int]  # a backend may keep an `array` from step to step, so no page of one is ever replaced
    outputs: int
    draws: Sequence[Draw] = ()
    state: int = -1  # where the sequence's state is, if the network has one. It is updated in place
    adapter: str = ""  # as it was added to the executor
    second_text: int = 0  # the position at which a pair's second text begins
    sequence: int = -1  # never reused. Spans with the same one have the same prompt, and an output that only grows


class PageCopy(NamedTuple):
    source: int
    target: int


class StateCopy(NamedTuple):
    source: int
    target: int
    tokens: int  # that the state has seen


Copy = PageCopy | StateCopy


@dataclass(slots=True)
class Step:
    spans: Sequence[Span] = ()
    before: Sequence[Copy] = ()  # in order
    after: Sequence[Copy] = ()


Drawn = tuple[int, Logprob | None]  # the token is -1 if the logits are not finite, or no token is allowed
Outcome = list[Drawn] | NDArray[np.float32]  # of one span: one for each draw, or else [outputs, width]
