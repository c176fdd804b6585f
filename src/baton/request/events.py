"""What an engine says of a generation: `Started`, then `Tokens`, ending with exactly one terminal event.

The terminal event is `Tokens` with `finish` set, or `Failed`. After a move to another engine,
`Started` comes again.
"""

from typing import Literal

from msgspec import Struct

from baton.request.errors import Problem

Finish = Literal["stop", "length", "cancelled"]


class Logprob(Struct, frozen=True, array_like=True):
    """Raw log-probabilities, always finite: before temperature, penalties and masks."""

    value: float
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first


class Started(Struct, frozen=True, array_like=True, tag=True):
    """The prompt is computed."""

    id: str
    engine: str
    fingerprint: str
    weight_version: int
    cached_tokens: int
    prompt_logprobs: list[Logprob] | None = None  # of prompt[1:]
    queued_seconds: float = 0.0  # from its arrival at the engine to its first step
    vector: bytes | None = None  # of a pooled request, as little-endian float32: an embedding, or one raw score


class Tokens(Struct, frozen=True, array_like=True, tag=True, gc=False):
    """New ids. A stop id is included, as the last one."""

    id: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    finish: Finish | None = None


class Failed(Struct, frozen=True, array_like=True, tag=True):
    """Ends a generation or a command. `Engine` handles raise it as its `BatonError`."""

    id: str
    problem: Problem


Event = Started | Tokens
