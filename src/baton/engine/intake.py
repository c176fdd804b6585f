"""The way in: a request is checked, counted and given its guide before it joins the scheduler's queue."""

from collections.abc import Callable

from baton.engine.generation import GenerateJob
from baton.engine.jobs import Job, Jobs
from baton.engine.validation import check_request
from baton.guides import GuideCompiler, PendingMatcher
from baton.request.commands import EngineInfo, Generate
from baton.request.errors import BatonError, Overloaded
from baton.request.generation import Request
from baton.wire import Peer


class Intake:
    def __init__(
        self, jobs: Jobs, info: EngineInfo, limit: int, enter: Callable[[Job], None], wake: Callable[[], None]
    ) -> None:
        self._enter = enter
        self._jobs, self._info, self._limit, self._wake = jobs, info, limit, wake
        self._compiler = GuideCompiler(info.files, info.eos_token_ids, self._on_compiled)
        self._compiling: list[tuple[GenerateJob, PendingMatcher]] = []
        self._news = False
        self._last: Request | None = None

    def admit(self, peer: Peer, command: Generate) -> None:
        """Raises before anything is registered."""
        request = command.request
        check_request(request, self._info, self._last)
        self._last = request
        if len(self._jobs) >= self._limit and not (request.choice or request.output or command.lease):
            raise Overloaded(f"the engine holds {len(self._jobs)} requests, and its limit is {self._limit}")
        generation = GenerateJob(peer, request, self._jobs.variants.find(request.adapter), self._info.eos_token_ids)
        self._jobs.register(generation)
        if request.guide is None or generation.finished:
            self._enter(generation)
        elif not self._settle(
            generation, pending := self._compiler.start(request.guide, request.output, request.id, request.client)
        ):
            self._compiling.append((generation, pending))

    def poll(self) -> None:
        self._compiler.new_step()
        if self._news:
            self._news = False
            self._compiling = [each for each in self._compiling if not self._settle(*each)]

    def close(self) -> None:
        for _, pending in self._compiling:
            pending.cancel()
        self._compiler.close()

    def _on_compiled(self) -> None:
        self._news = True
        self._wake()

    def _settle(self, generation: GenerateJob, pending: PendingMatcher) -> bool:
        """False while the guide is compiling."""
        if not generation.live:
            pending.cancel()
            return True
        try:
            if (matcher := pending.poll()) is None:
                return False
            generation.follow(matcher)
            self._enter(generation)
        except BatonError as error:
            self._jobs.fail(generation, error)
        return True
