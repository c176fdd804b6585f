"""Find the strategy that a user named."""

import inspect
import runpy
from pathlib import Path
from typing import cast

from baton.request.errors import SetupError
from baton.router.strategies import BUILT_IN, Strategy


def load_strategy(spec: str) -> Strategy:
    """`spec` is a built-in name or FILE.py:NAME. A file is run afresh each time, so a switch picks up its edits."""
    if spec in BUILT_IN:
        return BUILT_IN[spec]
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise SetupError(f"unknown strategy {spec!r}: give one of {', '.join(BUILT_IN)}, or FILE.py:NAME", "strategy")
    if not Path(file).is_file():
        raise SetupError(f"strategy file {file} does not exist", "strategy")
    try:
        names = runpy.run_path(file, run_name="baton_user_strategy")
    except (Exception, SystemExit) as error:
        raise SetupError(f"cannot load {file}: {type(error).__name__}: {error}", "strategy") from error
    if name not in names:
        raise SetupError(f"{file} does not define {name!r}", "strategy")
    strategy = names[name]
    try:
        inspect.signature(strategy).bind("request", "pool")
    except TypeError:
        usable = False
    else:
        usable = not (inspect.iscoroutinefunction(strategy) or inspect.isgeneratorfunction(strategy))
    if not usable:
        raise SetupError(f"{spec} must be an async generator that takes (request, pool) and yields events", "strategy")
    return cast(Strategy, strategy)
