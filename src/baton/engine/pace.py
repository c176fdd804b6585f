"""What work costs, and so how much of it a step may hold. The unit is one token at a short context, without logits."""

import math
from dataclasses import dataclass

from baton.backends.network import Network
from baton.backends.ops import Attend

STEP_SECONDS = 2.0  # with one sequence in the engine. A router takes one that stays silent for frozen
SHARED_STEP_SECONDS = 0.2  # while others wait for the step
SHARED_STEP_COST = 96  # about 15 gaps of a lone stream. Smaller steps would spend their time on reading the weights
FIRST_STEP_COST = 32  # the speed is not known yet
LEAST_COST = 8

# As multiples of a matmul's multiply-add, measured on AVX2 with int8 weights.
_ATTENTION_PRODUCT = 2.5
_BYTE_OF_KV = 3.0


@dataclass(frozen=True)
class Costs:
    attend: float = 0.0  # for each token and each position that it sees
    read: float = 0.0  # for each span and each position, since a span reads its KV once
    output: float = 0.0  # for each row of logits

    @classmethod
    def of(cls, network: Network) -> "Costs":
        unit, attend = float(sum(operation.products for operation in network.program)), 0.0
        for layer in network.program:
            if isinstance(layer, Attend):
                products = 2 * layer.width * _ATTENTION_PRODUCT
                if layer.window and 2 * layer.window <= network.context:
                    unit += products * layer.window / 2
                else:
                    attend += products
        head = network.head.rows * network.head.columns if network.head else 0
        return cls(attend / unit, network.cache_shape.token_bytes * _BYTE_OF_KV / unit, head / unit)

    def span(self, start: float, tokens: int, outputs: int) -> float:
        """It is linear in `start`, which lets the scheduler price many replies with one call."""
        return tokens * (1 + self.attend * (start + tokens / 2)) + self.read * start + self.output * outputs


class Pace:
    """Learns the machine's speed from the steps that it takes."""

    def __init__(self) -> None:
        self._seconds: float | None = None  # of one unit, in a step that is bound by arithmetic
        self.overhead = 4.0  # what a step of replies takes beyond its cost, in units: mostly the wait for the weights

    def budget(self, shared: bool) -> float:
        if self._seconds is None:
            return FIRST_STEP_COST
        longest = STEP_SECONDS / self._seconds
        wanted = max(SHARED_STEP_COST, SHARED_STEP_SECONDS / self._seconds) if shared else math.inf
        return max(LEAST_COST, min(wanted, longest))

    def observe(self, cost: float, seconds: float, has_prompts: bool) -> None:
        if cost < 1:
            return
        each = max(seconds, 1e-6) / cost
        if self._seconds is not None:  # a step may be slowed by chance, but never hastened
            self._seconds = min(self._seconds, 2 * each)
        # A small step waits on memory, and says little of a large one, unless it is nearly all that was allowed.
        if cost >= min(3 * LEAST_COST, 0.75 * self.budget(shared=True)):
            self._seconds = each if self._seconds is None else (self._seconds + each) / 2
        elif self._seconds is not None and not has_prompts:
            self.overhead += 0.2 * (min(max(seconds / self._seconds - cost, 0.0), 16.0) - self.overhead)
