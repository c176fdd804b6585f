"""The most recently used guides of one vocabulary, each compiled and at its start."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

from baton.guides.grammar import describe, to_grammar
from baton.guides.matcher import Matcher
from baton.guides.trial import Trial
from baton.guides.vocabulary import Vocabulary
from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource

CACHED_GUIDES = 64


class GuideCache:
    """Refusals are kept too, so that a client's retries of a slow schema cost nothing."""

    def __init__(self, vocabulary: Vocabulary, trial: Trial | None = None) -> None:
        self.vocabulary = vocabulary
        self._trial = trial
        self._outcomes: OrderedDict[GuideSource, Matcher | str] = OrderedDict()
        self._lock = threading.Lock()

    def cached(self, source: GuideSource) -> Matcher | None:
        """Never waits for a compilation."""
        with self._lock:
            if source not in self._outcomes:
                return None
            self._outcomes.move_to_end(source)
            return _fresh(self._outcomes[source])

    def matcher(self, source: GuideSource, token_ids: Sequence[int] = ()) -> Matcher:
        matcher = self.cached(source) or self._add(source)
        matcher.replay(token_ids)
        return matcher

    def _add(self, source: GuideSource) -> Matcher:
        outcome: Matcher | str
        try:
            outcome = self._compile(source)
        except InvalidRequest as error:
            outcome = error.message
        with self._lock:
            self._outcomes[source] = outcome
            if len(self._outcomes) > CACHED_GUIDES:
                self._outcomes.popitem(last=False)
            return _fresh(outcome)

    def _compile(self, source: GuideSource) -> Matcher:
        grammar = to_grammar(source, self.vocabulary.forces_tokens)
        if self._trial and (breach := self._trial.run(grammar)):
            raise InvalidRequest(f"{describe(source)} cannot be used: {breach}")
        try:
            return Matcher.compile(grammar, self.vocabulary)
        except InvalidRequest as error:
            problem = error.message
        for part in source.parts:
            self._compile(part)  # raises under the name of the part that is at fault
        raise InvalidRequest(f"{describe(source)} cannot be used: {problem}")


def _fresh(outcome: Matcher | str) -> Matcher:
    if isinstance(outcome, str):
        raise InvalidRequest(outcome)
    return outcome.copy()
