"""Compiles an engine's guides on threads of their own, so that the step loop never waits for one.

Every guide starts in the quickest lane, and moves on to the next if it needs more time than that gives.
So a quick guide never waits for the whole of a slow one. Within a lane, clients take turns.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from baton.guides.budget import Account, StepBudget
from baton.guides.cache import CACHED_GUIDES, Effort, GuideCache
from baton.guides.matcher import Matcher
from baton.guides.rota import Owner, Rota
from baton.guides.trial import MAX_SECONDS, Overrun, Trial
from baton.guides.vocabulary import Vocabulary
from baton.request.errors import BatonError
from baton.request.generation import GuideSource
from baton.text.tokenizer import Tokenizer

_QUICK_LANES = (0.1, 1.0)  # seconds of CPU time


@dataclass
class PendingMatcher:
    source: GuideSource
    output: list[int]
    account: Account
    future: Future[Matcher] = field(default_factory=Future)
    wanted: bool = True

    def poll(self) -> Matcher | None:
        """Never blocks. None while the guide is compiling; raises `BatonError` if it was refused."""
        return self.future.result() if self.future.done() else None

    def cancel(self) -> None:
        self.wanted = False


@dataclass
class _Lane:
    effort: Effort
    jobs: Rota[PendingMatcher] = field(default_factory=Rota)
    too_slow: set[int] = field(default_factory=set)  # hashes of sources, so that siblings are not each tried here
    thread: threading.Thread | None = None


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
        limits = [*(seconds for seconds in _QUICK_LANES if seconds < max_seconds), max_seconds]
        self._lanes = [_Lane(Effort(Trial(), seconds, last=seconds == max_seconds)) for seconds in limits]
        self._cache: GuideCache | None = None
        self._budget = StepBudget()
        self._changed = threading.Condition()
        self._closed = False

    def start(
        self, source: GuideSource, output: Sequence[int] = (), request_id: str = "", client: str = ""
    ) -> PendingMatcher:
        """The matcher will stand after `output`. A cached guide is ready at once, whatever else is compiling."""
        pending = PendingMatcher(source, list(output), self._budget.account(Owner.of(client, request_id)))
        try:
            if not output and self._cache and (matcher := self._cache.cached(source)):
                pending.future.set_result(matcher.charging(pending.account))
            else:
                self._enqueue(0, pending)
        except BatonError as error:
            pending.future.set_exception(error)
        return pending

    def new_step(self) -> None:
        """Call it before each step. It renews the time for masks, and computes some that `Matcher.ready` put off."""
        self._budget.new_step()

    def close(self) -> None:
        """The threads and their trial processes end after the jobs in hand."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _enqueue(self, number: int, pending: PendingMatcher) -> None:
        lane = self._lanes[number]
        with self._changed:
            lane.jobs.put(pending.account.owner, pending)
            if lane.thread is None:
                lane.thread = threading.Thread(target=self._work, args=(number,), name="baton-guides", daemon=True)
                lane.thread.start()
            self._changed.notify_all()

    def _work(self, number: int) -> None:
        lane = self._lanes[number]
        while True:
            with self._changed:
                self._changed.wait_for(lambda: lane.jobs or self._closed)
                if self._closed:
                    break
                pending = lane.jobs.take()
            if pending.wanted and not self._settle(lane, pending):
                self._enqueue(number + 1, pending)
            del pending  # it would keep its matcher alive
        assert lane.effort.trial
        lane.effort.trial.close()

    def _settle(self, lane: _Lane, pending: PendingMatcher) -> bool:
        """False if it needs more time than this lane gives."""
        try:
            if self._cache is None:
                self._cache = GuideCache(Vocabulary.of(Tokenizer(self._files), self._eos_ids, force_tokens=True))
            if hash(pending.source) in lane.too_slow and not self._cache.cached(pending.source):
                return False
            matcher = self._cache.matcher(pending.source, pending.output, lane.effort)
            pending.future.set_result(matcher.charging(pending.account))
        except BatonError as error:
            if isinstance(error, Overrun) and not lane.effort.last:
                if len(lane.too_slow) >= CACHED_GUIDES:
                    lane.too_slow.clear()
                lane.too_slow.add(hash(pending.source))
                return False
            pending.future.set_exception(error)
        except BaseException as error:  # a Rust panic is no `Exception`, and must end only its own request
            pending.future.set_exception(BatonError(f"the guide could not be compiled: {error}"))
        self._wake()
        return True
