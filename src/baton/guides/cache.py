"""The most recently used guides of one vocabulary, each compiled and at its start."""

import logging
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from baton.guides.grammar import check_size, describe, may_relax, translate, without_schema
from baton.guides.matcher import Matcher
from baton.guides.trial import Overrun, Trial
from baton.guides.vocabulary import Vocabulary
from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource

CACHED_GUIDES = 64
_MAX_FAULTY_PARTS = 3  # each costs a trial; past this many, no tool that may be relaxed keeps its schema
_REPLAYED_AT_ONCE = 8  # llguidance holds the GIL meanwhile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Effort:
    """Where a guide is tried, and for how long. Unless it is the last, `Overrun` means that more time may be given."""

    trial: Trial | None = None
    seconds: float = math.inf
    last: bool = True


_UNLIMITED = Effort()


class GuideCache:
    """Refusals are kept too, so that a client's retries of a slow schema cost nothing."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._outcomes: OrderedDict[GuideSource, Matcher | str] = OrderedDict()
        self._lock = threading.Lock()

    def cached(self, source: GuideSource) -> Matcher | None:
        """Never waits for a compilation."""
        with self._lock:
            if source not in self._outcomes:
                return None
            self._outcomes.move_to_end(source)
            return _fresh(self._outcomes[source])

    def matcher(self, source: GuideSource, token_ids: Sequence[int] = (), effort: Effort = _UNLIMITED) -> Matcher:
        return _replayed(self.cached(source) or self._add(source, effort), token_ids, effort)

    def _add(self, source: GuideSource, effort: Effort) -> Matcher:
        check_size(source)
        outcome: Matcher | str
        try:
            outcome = self._continued(source, effort) if source.prefix else self._compile(source, effort)
        except InvalidRequest as error:
            if isinstance(error, Overrun) and not effort.last:
                raise
            outcome = error.message
        with self._lock:
            self._outcomes[source] = outcome
            if len(self._outcomes) > CACHED_GUIDES:
                self._outcomes.popitem(last=False)
            return _fresh(outcome)

    def _continued(self, source: GuideSource, effort: Effort) -> Matcher:
        matcher = self.matcher(replace(source, prefix=()), effort=effort)
        try:
            return _replayed(matcher, source.prefix, effort).starting_here()
        except Overrun:
            raise
        except InvalidRequest:
            raise InvalidRequest("the continued message is not the start of a reply that the guide allows") from None

    def _compile(self, source: GuideSource, effort: Effort) -> Matcher:
        try:
            return self._attempt(source, effort)
        except InvalidRequest as error:
            if not source.parts or (isinstance(error, Overrun) and not effort.last):
                raise
            if not effort.last:
                raise Overrun("finding the part that is at fault takes longer") from None
            problem = error
        parts, faults = list(source.parts), 0
        for index, part in enumerate(parts):
            try:
                self._attempt(part, effort)
            except InvalidRequest:
                if not may_relax(part):
                    raise  # under the name of the part that is at fault
                parts[index] = without_schema(part)
                if (faults := faults + 1) == _MAX_FAULTY_PARTS:
                    break
        fewer = tuple(without_schema(part) if may_relax(part) else part for part in parts)
        for each in dict.fromkeys([tuple(parts), fewer]):
            try:
                if each != source.parts:
                    return self._attempt(replace(source, parts=each), effort)
            except InvalidRequest as error:
                problem = error
        raise problem

    def _attempt(self, source: GuideSource, effort: Effort) -> Matcher:
        if effort.trial:
            translation = effort.trial.translate(source, self.vocabulary, effort.seconds)
        else:
            translation = translate(source, self.vocabulary.forces_tokens)
        try:
            matcher = Matcher.compile(translation.grammar, self.vocabulary)
        except InvalidRequest as error:
            raise InvalidRequest(f"{describe(source)} cannot be used: {error.message}") from None
        for note in translation.relaxed:
            _log_once(note)
        return matcher


def _replayed(matcher: Matcher, token_ids: Sequence[int], effort: Effort) -> Matcher:
    deadline = time.thread_time() + effort.seconds
    for start in range(0, len(token_ids), _REPLAYED_AT_ONCE):
        if time.thread_time() > deadline:
            raise Overrun(f"the guide takes more than {effort.seconds:g} s to read the reply so far")
        matcher.replay(token_ids[start : start + _REPLAYED_AT_ONCE])
    return matcher


@lru_cache(maxsize=4096)
def _log_once(note: str) -> None:
    log.warning("%s", note)


def _fresh(outcome: Matcher | str) -> Matcher:
    if isinstance(outcome, str):
        raise InvalidRequest(outcome)
    return outcome.copy()
