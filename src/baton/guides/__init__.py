"""Guides hold a generation to a JSON Schema, a regex, a grammar or a list of choices.

`Guide` is for any sampling loop. Baton's engine uses `GuideCompiler` and `Matcher`.
llguidance is imported only when the first guide is compiled.
"""

from baton.guides.compiler import GuideCompiler as GuideCompiler
from baton.guides.compiler import PendingMatcher as PendingMatcher
from baton.guides.guide import Guide
from baton.guides.matcher import Matcher as Matcher

__all__ = ["Guide"]
