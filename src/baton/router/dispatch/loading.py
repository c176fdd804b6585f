"""Find the strategy that a user named."""

import inspect
from typing import cast

from baton.request.errors import SetupError
from baton.router.strategies import BUILT_IN, Strategy
from baton.user_code import load_named


def load_strategy(spec: str) -> Strategy:
    """`spec` is a built-in name or FILE.py:NAME. A file is run afresh each time, so a switch picks up its edits."""
    if spec in BUILT_IN:
        return BUILT_IN[spec]
    if ".py:" not in spec:
        raise SetupError(f"unknown strategy {spec!r}: give one of {', '.join(BUILT_IN)}, or FILE.py:NAME", "strategy")
    strategy = cast(Strategy, load_named(spec, "strategy"))
    try:
        inspect.signature(strategy).bind("request", "pool")
    except TypeError:
        usable = False
    else:
        usable = not (inspect.iscoroutinefunction(strategy) or inspect.isgeneratorfunction(strategy))
    if not usable:
        raise SetupError(f"{spec} must be an async generator that takes (request, pool) and yields events", "strategy")
    return strategy
