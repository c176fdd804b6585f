"""What an engine is written against: a backend, its KV cache, and one step's input and output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.backends.ops import KVShape, Loader, Network
from baton.request.events import Logprob
from baton.request.generation import Sampling

PAGE_TOKENS = 16

Quantize = Literal["none", "int8", "int4"]


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence. Position p lives in pages[p // PAGE_TOKENS].

    Every span's keys and values are stored before any span attends, so a span may read a page
    that another span of the same step fills.
    """

    tokens: list[int]
    start: int  # position of tokens[0]
    pages: list[int]
    outputs: int  # how many of the last tokens need logits


@dataclass(slots=True)
class Draw:
    """How to choose, or only score, the token after one output row."""

    sampling: Sampling
    choice: int
    position: int  # of the token being chosen; the random number depends on (seed, choice, position) alone
    prompt: Sequence[int] = ()  # these two are read only for penalties
    output: Sequence[int] = ()
    mask: NDArray[np.int32] | None = None  # bit t % 32 of word t // 32 allows token t; missing words forbid
    given: int | None = None  # score this token instead of choosing one
    logprobs: int | None = None


class KVCache(Protocol):
    """Storage only. A slot is page * PAGE_TOKENS + offset."""

    def read(self, slots: NDArray[np.int32]) -> NDArray[np.uint16]:
        """A fresh array with one row of `KVShape.token_bytes` a slot."""

    def write(self, slots: NDArray[np.int32], rows: NDArray[np.uint16]) -> None: ...


class Executor(Protocol):
    """A network bound to a cache."""

    def step(self, spans: Sequence[Span], draws: Sequence[Draw]) -> list[tuple[int, Logprob | None]]:
        """Run the spans and serve one draw an output row, in order. Logits exist for a few rows at a time.

        A row with non-finite logits, or with no token allowed, gives token -1.
        """

    def logits(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Run the spans and return [output rows, vocab_size]."""


class Backend(Loader, Protocol):
    @property
    def identity(self) -> str:
        """All that decides this backend's bits: name, instruction set or GPU, kernel version, quantization."""

    @property
    def description(self) -> str:
        """For people, such as "cpu, avx2, 2 threads"."""

    @property
    def step_tokens(self) -> int:
        """A good number of tokens for one step."""

    def kv_bytes_available(self) -> int:
        """What a KV pool may take, now that the weights are loaded."""

    def kv_cache(self, shape: KVShape, pages: int) -> KVCache: ...

    def executor(self, network: Network, cache: KVCache, tokens: int) -> Executor:
        """`tokens` is the tokenizer's size: ids from there on are never sampled or listed."""
