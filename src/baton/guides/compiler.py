"""Compiles guides away from the step loop, and keeps the recent ones."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future

from baton.guides.matcher import Matcher
from baton.guides.vocabulary import Vocabulary
from baton.request.errors import BatonError, InvalidRequest
from baton.request.generation import GuideSource
from baton.text.tokenizer import Tokenizer

CACHED_GUIDES = 64


class GuideCache:
    """The most recently used guides of one vocabulary, each at its start."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._compiled: OrderedDict[GuideSource, Matcher] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, source: GuideSource) -> Matcher | None:
        with self._lock:
            if source not in self._compiled:
                return None
            self._compiled.move_to_end(source)
            return self._compiled[source].copy()

    def matcher(self, source: GuideSource, token_ids: Sequence[int] = ()) -> Matcher:
        matcher = self.get(source)
        if matcher is None:
            matcher = Matcher.compile(source, self.vocabulary)
            with self._lock:
                self._compiled[source] = matcher.copy()
                if len(self._compiled) > CACHED_GUIDES:
                    self._compiled.popitem(last=False)
        matcher.replay(token_ids)
        return matcher


class PendingMatcher:
    def __init__(self) -> None:
        self.future: Future[Matcher] = Future()

    def poll(self) -> Matcher | None:
        """Never blocks. None while the guide is compiling; raises `BatonError` if it was refused."""
        return self.future.result() if self.future.done() else None

    def cancel(self) -> None:
        self.future.cancel()


class GuideCompiler:
    """Costs nothing until the first guide. `wake` is called, from any thread, when a pending matcher is settled."""

    def __init__(
        self, files: Mapping[str, str], eos_ids: Iterable[int], wake: Callable[[], None] = lambda: None
    ) -> None:
        self._files, self._eos_ids, self._wake = files, eos_ids, wake
        self._cache: GuideCache | None = None
        self._lock = threading.Lock()

    def start(self, source: GuideSource, output: Sequence[int] = ()) -> PendingMatcher:
        pending = PendingMatcher()
        threading.Thread(target=self._run, args=(pending, source, list(output)), daemon=True).start()
        return pending

    def _run(self, pending: PendingMatcher, source: GuideSource, output: list[int]) -> None:
        with self._lock:
            if not pending.future.set_running_or_notify_cancel():
                return
            try:
                if self._cache is None:
                    self._cache = GuideCache(Vocabulary.of(Tokenizer(self._files), self._eos_ids, force_tokens=True))
                pending.future.set_result(self._cache.matcher(source, output))
            except BatonError as error:
                pending.future.set_exception(error)
        self._wake()
