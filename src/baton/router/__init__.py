"""Chooses engines for requests, and carries them on when an engine is lost.

A strategy needs `Pool` and `Engine`, and only as type annotations.
"""

from baton.router.dispatch.generation import Generation
from baton.router.dispatch.loading import load_strategy
from baton.router.dispatch.pool import Pool
from baton.router.members.engine import Engine
from baton.router.router import Router
from baton.router.settings import RouterSettings

__all__ = ["Engine", "Generation", "Pool", "Router", "RouterSettings", "load_strategy"]
