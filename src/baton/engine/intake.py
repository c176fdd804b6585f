"""The way in. A command's requests are checked, counted and given their guides together, or refused together."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.engine.generation import Generation
from baton.engine.jobs import Jobs
from baton.engine.validation import check_request
from baton.guides import GuideCompiler, PendingMatcher
from baton.request.commands import EngineInfo, Generate
from baton.request.errors import BatonError, Overloaded
from baton.wire import Peer


@dataclass(eq=False)
class _Group:
    generations: list[Generation]
    guides: dict[Generation, PendingMatcher]


class Intake:
    def __init__(self, jobs: Jobs, info: EngineInfo, limit: int, wake: Callable[[], None]) -> None:
        self._jobs, self._info, self._limit, self._wake = jobs, info, limit, wake
        self._compiler = GuideCompiler(info.files, info.eos_token_ids, self._on_compiled)
        self._compiling: list[_Group] = []
        self._news = False

    def admit(self, peer: Peer, command: Generate) -> None:
        """Raises before anything is registered."""
        requests = command.requests
        for request in requests:
            check_request(request, self._info)
        under_way = command.leases or any(request.output for request in requests)
        if self._jobs and len(self._jobs) + len(requests) > self._limit and not under_way:
            raise Overloaded(f"the engine holds {len(self._jobs)} requests, and its limit is {self._limit}")
        generations = [Generation(peer, request, self._info.eos_token_ids) for request in requests]
        self._jobs.register(generations)
        guides = {
            generation: self._compiler.start(generation.request.guide, generation.request.output)
            for generation in generations
            if generation.request.guide and not generation.finished
        }
        if not self._settle(group := _Group(generations, guides)):
            self._compiling.append(group)

    def poll(self, thorough: bool) -> None:
        if self._news or thorough:
            self._news = False
            self._compiling = [group for group in self._compiling if not self._settle(group)]

    def _on_compiled(self) -> None:
        self._news = True
        self._wake()

    def _settle(self, group: _Group) -> bool:
        """Queue the group or fail it. False if a guide is still compiling."""
        try:
            for generation, pending in list(group.guides.items()):
                if not generation.live:
                    pending.cancel()
                elif (matcher := pending.poll()) is None:
                    return False
                else:
                    generation.follow(matcher)
                del group.guides[generation]
        except BatonError as error:
            for pending in group.guides.values():
                pending.cancel()
            for generation in group.generations:
                self._jobs.fail(generation, error)
        for generation in group.generations:
            if generation.live:
                self._jobs.scheduler.add(generation)
        return True
