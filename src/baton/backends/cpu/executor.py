"""Records a network into a C++ program once, so that a step is one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.backends.base import Draw, Span
from baton.backends.cpu import _core
from baton.backends.ops import Activation, Attention, Network, Rope
from baton.request.events import Logprob


class CpuExecutor:
    def __init__(self, program: _core.Program, network: Network, tokens: int) -> None:
        result: Any = network.forward(_Recorder(program))
        head: Any = network.head
        program.finish(result, head)
        self._program = program
        self._vocab_size = network.vocab_size
        self._tokens = min(tokens, network.vocab_size)

    def step(self, spans: Sequence[Span], draws: Sequence[Draw]) -> list[tuple[int, Logprob | None]]:
        return [
            (token, None if draw.logprobs is None else Logprob(logprob, top))
            for draw, (token, logprob, top) in zip(draws, self._program.step(spans, draws, self._tokens), strict=True)
        ]

    def logits(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        out = np.empty((sum(span.outputs for span in spans), self._vocab_size), np.float32)
        self._program.logits(spans, out)
        return out


class _Recorder:
    """`Ops` in which a tensor is the index of the operation that makes it."""

    def __init__(self, program: _core.Program) -> None:
        self._program = program
        self._turns: dict[tuple[bytes, float], int] = {}

    def embed(self, tokens: Any, positions: Any = None) -> Any:
        return self._program.embed(tokens, positions)

    def rms_norm(self, x: Any, weight: Any, epsilon: float) -> Any:
        return self._program.normalize(x, weight, None, epsilon)

    def layer_norm(self, x: Any, weight: Any, bias: Any, epsilon: float) -> Any:
        return self._program.normalize(x, weight, bias, epsilon)

    def linear(self, x: Any, matrix: Any, residual: Any = None) -> Any:
        return self._program.linear(x, matrix, residual)

    def activate(self, x: Any, function: Activation, gated: bool) -> Any:
        return self._program.activate(x, _core.Activation[function], gated)

    def attend(self, qkv: Any, attention: Attention) -> Any:
        turns = self._turns_of(attention.rope) if attention.rope else None
        query_norm: Any = attention.query_norm
        key_norm: Any = attention.key_norm
        return self._program.attend(
            qkv,
            turns,
            attention.layer,
            attention.heads,
            attention.scale,
            attention.window,
            query_norm,
            key_norm,
            attention.norm_epsilon,
        )

    def _turns_of(self, rope: Rope) -> int:
        """Layers with the same RoPE share one table of cosines and sines a step."""
        frequencies = np.ascontiguousarray(rope.frequencies, np.float32)
        key = (frequencies.tobytes(), rope.gain)
        if key not in self._turns:
            self._turns[key] = self._program.turns(frequencies, rope.gain)
        return self._turns[key]
