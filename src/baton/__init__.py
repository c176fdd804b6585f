"""Baton serves open language models. Its names load on first use, so importing it is instant."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from baton.llm import LLM
    from baton.service import Loop, Service

__all__ = ["LLM", "Loop", "Service"]
__version__ = "0.1.0"

_HOMES = {"LLM": "baton.llm", "Loop": "baton.service", "Service": "baton.service"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'baton' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
