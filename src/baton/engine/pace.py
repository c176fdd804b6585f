"""Keeps steps short on a slow machine, because a router takes an engine that stays silent for frozen."""

STEP_SECONDS = 2.0
FIRST_STEP_TOKENS = 32  # the speed is not known yet
FEWEST_TOKENS = 8


def paced(budget: int, most: int, tokens: int, seconds: float) -> int:
    """The next step's budget, after one that computed `tokens` in `seconds`."""
    if tokens < FEWEST_TOKENS:  # such a step waits on memory, and says little of a larger one
        return budget
    return min(most, max(FEWEST_TOKENS, int(tokens * STEP_SECONDS / max(seconds, 1e-6))))
