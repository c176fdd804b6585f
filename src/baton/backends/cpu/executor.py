"""Hands a network's operations to the C++ core once, which then runs a whole step without Python."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from baton.backends.base import Executor
from baton.backends.cpu import _core
from baton.backends.network import Adapter, Network
from baton.backends.ops import Operation
from baton.backends.step import Copy, Outcome, PageCopy, Span, Step
from baton.request.events import Logprob

_Progress = Callable[[], None] | None


class CpuExecutor(Executor):
    def __init__(self, machine: _core.Machine, cache: _core.Cache, network: Network, tokens: int) -> None:
        places = {operation: place for place, operation in enumerate(network.program)}
        lowered = [(type(each).__name__, _fields(each, places, network.layer_of.get(each))) for each in places]
        self._program = _core.Program(machine, cache, lowered, network.head, network.soft_cap or 0.0)
        self._cache = cache
        self._operations = len(places)
        self._width = network.output_width
        self._tokens = min(tokens, self._width)

    def run(self, step: Step, progress: _Progress = None) -> list[Outcome]:
        self._copy(step.before)
        self._program.run(step.spans, progress)
        self._copy(step.after)
        outcomes: list[Outcome] = []
        row = 0
        for draws, neighbours in groupby(step.spans, lambda span: bool(span.draws) or not span.outputs):
            spans = list(neighbours)
            count, at = sum(span.outputs for span in spans), 0
            served = self._draw(row, spans, progress) if draws else self._rows(row, count)
            for span in spans:
                outcomes.append(served[at : at + span.outputs])
                at += span.outputs
            row += count
        return outcomes

    def add_adapter(self, name: str, adapter: Adapter) -> None:
        self._program.add_adapter(name, [adapter.get(place, ()) for place in range(self._operations)])

    def remove_adapter(self, name: str) -> None:
        self._program.remove_adapter(name)

    def _copy(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            if isinstance(copy, PageCopy):
                self._cache.copy_page(*copy)
            else:
                self._cache.copy_state(*copy)

    def _draw(self, row: int, spans: list[Span], progress: _Progress) -> Outcome:
        if any(len(span.draws) != span.outputs for span in spans):
            raise ValueError("there must be one draw for each output row")
        draws = [draw for span in spans for draw in span.draws]
        drawn = self._program.serve(row, draws, self._tokens, progress)
        return [
            (token, None if draw.logprobs is None else Logprob(logprob, top))
            for draw, (token, logprob, top) in zip(draws, drawn, strict=True)
        ]

    def _rows(self, row: int, count: int) -> Outcome:
        rows = np.empty((count, self._width), np.float32)
        self._program.outputs(row, rows)
        return rows


def _fields(operation: Operation, places: dict[Operation, int], layer: int | None) -> dict[str, Any]:
    """As `Definition` in csrc/operation.h takes them. Tuples are for Python alone."""
    fields: dict[str, Any] = {}
    for name, value in (vars(operation) | {"layer": layer}).items():
        if isinstance(value, Operation):
            fields[name] = _core.Input(places[value])
        elif isinstance(value, np.ndarray):
            fields[name] = np.ascontiguousarray(value, np.float32).ravel()
        elif value is not None and not isinstance(value, tuple):
            fields[name] = value
    return fields
