"""Compiles an engine's guides on a thread of their own, so that the step loop never waits for one."""

import queue
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from baton.guides.cache import GuideCache
from baton.guides.matcher import Matcher
from baton.guides.trial import MAX_SECONDS, Trial
from baton.guides.vocabulary import Vocabulary
from baton.request.errors import BatonError
from baton.request.generation import GuideSource
from baton.text.tokenizer import Tokenizer


@dataclass
class PendingMatcher:
    source: GuideSource
    output: list[int]
    future: Future[Matcher] = field(default_factory=Future)

    def poll(self) -> Matcher | None:
        """Never blocks. None while the guide is compiling; raises `BatonError` if it was refused."""
        return self.future.result() if self.future.done() else None

    def cancel(self) -> None:
        self.future.cancel()


class GuideCompiler:
    """Costs nothing until the first guide. `wake` is called, from another thread, when a compilation ends."""

    def __init__(
        self,
        files: Mapping[str, str],
        eos_ids: Iterable[int],
        wake: Callable[[], None] = lambda: None,
        max_seconds: float = MAX_SECONDS,
    ) -> None:
        self._files, self._eos_ids, self._wake = files, list(eos_ids), wake
        self._trial = Trial(max_seconds)
        self._cache: GuideCache | None = None
        self._jobs: queue.SimpleQueue[PendingMatcher | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self, source: GuideSource, output: Sequence[int] = ()) -> PendingMatcher:
        """The matcher will stand after `output`. A cached guide is ready at once, whatever else is compiling."""
        pending = PendingMatcher(source, list(output))
        try:
            if not output and self._cache and (matcher := self._cache.cached(source)):
                pending.future.set_result(matcher.limit_time())
                return pending
        except BatonError as error:
            pending.future.set_exception(error)
            return pending
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="baton-guides", daemon=True)
            self._thread.start()
        self._jobs.put(pending)
        return pending

    def close(self) -> None:
        """The thread and its trial process end after the jobs in hand."""
        self._jobs.put(None)

    def _work(self) -> None:
        while pending := self._jobs.get():
            if not pending.future.set_running_or_notify_cancel():
                continue
            try:
                pending.future.set_result(self._matcher(pending))
            except BatonError as error:
                pending.future.set_exception(error)
            except BaseException as error:  # a Rust panic is no `Exception`, and must end only its own request
                pending.future.set_exception(BatonError(f"the guide could not be compiled: {error}"))
            self._wake()
        self._trial.close()

    def _matcher(self, pending: PendingMatcher) -> Matcher:
        if self._cache is None:
            vocabulary = Vocabulary.of(Tokenizer(self._files), self._eos_ids, force_tokens=True)
            self._cache = GuideCache(vocabulary, self._trial)
        return self._cache.matcher(pending.source, pending.output).limit_time()
