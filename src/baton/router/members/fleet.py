"""Who belongs to the fleet, and who can take a request."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from baton.request.commands import EngineInfo, GetInfo
from baton.request.errors import BatonError, NotFound, Unavailable
from baton.request.revisions import WEIGHTS, Revision
from baton.router.control.plan import FleetPlan, SharedPlan
from baton.router.dispatch.permits import PermitQueue
from baton.router.members.engine import Engine
from baton.router.members.member import Member, log
from baton.router.settings import RouterSettings

T = TypeVar("T")


class Fleet:
    """`catch_up` is run for an engine that lacks something, once at a time."""

    def __init__(self, settings: RouterSettings, catch_up: Callable[[Engine], Coroutine[Any, Any, None]]) -> None:
        self.settings = settings
        self.plan = SharedPlan(FleetPlan(settings.strategy), settings.shared_folder)
        self.plan.on_change = self._review
        self.members: dict[str, Member] = {}
        self.engines: list[Engine] = []
        self.queue = PermitQueue(settings, lambda: list(self.members.values()))
        self.changed = asyncio.Event()  # set, and replaced, at every change
        self.departed: Counter[str] = Counter()  # the totals of engines that have left
        self._catch_up = catch_up
        self._awaited: dict[str, tuple[EngineInfo, float]] = {}  # models whose engine is being replaced, and until when
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._chores: dict[tuple[str, str], asyncio.Task[Any]] = {}  # by engine and purpose
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def models(self) -> dict[str, EngineInfo]:
        """By name, with the context that all of a model's engines have, and the adapters that the fleet has."""
        now, models = time.monotonic(), dict[str, EngineInfo]()
        infos = [engine.info for engine in sorted(self.engines, key=lambda e: e.state != "up") if engine.info]
        for info in infos:
            known = models.setdefault(info.model, info)
            if known is not info:
                context, adapters = min(known.context, info.context), info.adapters | known.adapters
                models[info.model] = replace(
                    known, context=context, adapters=adapters, exact=known.exact and info.exact
                )
        models |= {name: info for name, (info, until) in self._awaited.items() if until > now and name not in models}
        for name, revisions in self.plan.current.revisions.items():
            if name in models and revisions.keys() - {WEIGHTS}:
                named = {item: revision.content for item, revision in revisions.items()} | models[name].adapters
                live = {
                    item: named[item] for item in named if item and (item not in revisions or revisions[item].content)
                }
                models[name] = replace(models[name], adapters=live)
        return models

    def serving(self, model: str) -> list[Engine]:
        """In service or not. No name means any model."""
        return [engine for engine in self.engines if engine.info and model in (engine.info.model, "")]

    def able(self, model: str, adapter: str) -> list[Engine]:
        """Those that could take such a request, now or when they are back. Raises if none is even to be expected."""
        engines = self.serving(model)
        able = [engine for engine in engines if engine.serves(adapter) and WEIGHTS not in engine.stuck]
        if not able:
            if not engines and model not in self.models:
                raise Unavailable("no engine is in service")
            if adapter and not any(adapter in info.adapters for n, info in self.models.items() if model in (n, "")):
                raise NotFound(f"the adapter {adapter[:200]} is not loaded", "model")
            causes = [
                next(iter(engine.stuck & {WEIGHTS, adapter} & engine.lacking().keys()), None) for engine in engines
            ]
            if engines and None not in causes:
                raise Unavailable(f"no engine is in service: {engines[0].gap(causes[0] or WEIGHTS)}")
        return able

    def learn(self, model: str, revisions: Mapping[str, Revision]) -> None:
        """Engines that were started from different files are not behind each other: only updates count."""

        def news(plan: FleetPlan) -> dict[str, Revision]:
            return {i: new for i, new in revisions.items() if new.stamp and new.newer_than(plan.revision(model, i))}

        if news(self.plan.current):
            with self.plan.edit() as plan:
                plan.revisions.setdefault(model, {}).update(news(plan))

    def wake(self, model: str) -> asyncio.Task[BatonError | None] | None:
        """Have a server load the model, if all that offer it have it unloaded. The task gives the refusal, if any."""

        async def load(engine: Engine) -> BatonError | None:
            try:
                await engine.link.call(GetInfo(""))
            except BatonError as error:
                return error
            engine.check_now()
            return None

        engines = [engine for engine in self.engines if engine.model == model]
        if any(engine.state == "up" for engine in engines):
            return None
        unloaded = next((engine for engine in engines if engine.state == "unloaded"), None)
        return self._once(unloaded, "load", load) if unloaded else None

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a task that ends, at the latest, with the fleet."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def add(self, member: Member) -> None:
        self.members[member.name] = member
        member.on_change = self._announce
        if isinstance(member, Engine):
            member.plan, member.on_news = self.plan, self.learn
            member.on_behind = partial(self._once, member, "catch up", self._catch_up)
            member.replaceable = lambda: any(other.state == "up" for other in self.serving(member.model))
        self._watches[member.name] = self.spawn(member.watch())
        self._announce()

    def remove(self, member: Member, replaced: bool = False) -> None:
        """At once. Requests that it still has go on elsewhere. If it will be `replaced`, its model stays a while."""
        log.info("%s has left the fleet", member.name)
        if isinstance(member, Engine):
            self.departed += member.totals
            member.interrupt(f"{member.name} has left the fleet")
            if replaced and member.info:
                self._awaited[member.model] = member.info, time.monotonic() + self.settings.queue_timeout
        del self.members[member.name]
        self._watches.pop(member.name).cancel()
        self.spawn(member.close())
        self._announce()

    async def close(self) -> None:
        while self._tasks:  # a task may start another as it ends
            await _cancel(self._tasks)
        await asyncio.gather(*(member.close() for member in self.members.values()))

    def _once(self, engine: Engine, purpose: str, work: Callable[[Engine], Coroutine[Any, Any, T]]) -> asyncio.Task[T]:
        key = engine.name, purpose
        if key not in self._chores:
            self._chores[key] = self.spawn(work(engine))
            self._chores[key].add_done_callback(lambda _: self._chores.pop(key))
        return self._chores[key]

    def _review(self) -> None:
        for engine in self.engines:
            engine.review()

    def _announce(self) -> None:
        self.engines = [member for member in self.members.values() if isinstance(member, Engine)]
        self.queue.wake()
        self.changed.set()
        self.changed = asyncio.Event()


async def _cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    ending = list(tasks)
    for task in ending:
        task.cancel()
    await asyncio.wait(ending)
