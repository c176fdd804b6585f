"""Chooses engines for requests, and carries them on when an engine is lost.

A strategy needs `Pool` and `Engine`, and only as type annotations.
"""

from baton.router.engine import Engine
from baton.router.generation import Generation
from baton.router.loading import load_strategy
from baton.router.pool import Pool
from baton.router.router import Router
from baton.router.settings import RouterSettings

__all__ = ["Engine", "Generation", "Pool", "Router", "RouterSettings", "load_strategy"]
