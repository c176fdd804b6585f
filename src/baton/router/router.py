"""The one path from a front end to engines, whether there is one or a fleet."""

import asyncio
import contextlib
from collections.abc import Sequence
from types import TracebackType

from prometheus_client import Metric

from baton.request.commands import EngineInfo
from baton.request.errors import Conflict, InvalidRequest, NotFound, SetupError, Unavailable
from baton.request.generation import Request
from baton.request.revisions import WEIGHTS
from baton.router.addresses import normalize_url
from baton.router.control.catch_up import CatchUp
from baton.router.control.commands import refresh
from baton.router.control.plan import MemberKind
from baton.router.control.relay import lease_holder
from baton.router.dispatch.generation import Generation
from baton.router.dispatch.loading import load_strategy
from baton.router.dispatch.pool import Pool
from baton.router.links.local import LocalLink
from baton.router.members.engine import Engine
from baton.router.members.fleet import Fleet
from baton.router.members.member import Member, log
from baton.router.members.sources import Sources
from baton.router.metrics import QUEUE_WAIT
from baton.router.report import FleetState, assigned_roles, describe_member, describe_revisions, metric_families
from baton.router.settings import RouterSettings
from baton.router.strategies import BUILT_IN, SPLITTING, Events, Strategy, least_conn
from baton.wire import Transport

SETTLE_SECONDS = 2.0


class Router:
    """Use it in an `async with` block, on one event loop."""

    def __init__(self, settings: RouterSettings | None = None) -> None:
        self.settings = settings = settings or RouterSettings()
        self.fleet = Fleet(settings, lambda engine: CatchUp(self.fleet, engine).run())
        self.plan = self.fleet.plan
        self.sources = Sources(self.fleet)
        self.leaving = False  # this server is shutting down
        self.routed: set[Generation] = set()  # those that another router has sent here
        self._strategy = load_strategy(settings.strategy)
        self._strategy_changes = 0
        self._plan_changed = asyncio.Event()

    async def __aenter__(self) -> "Router":
        self.fleet.spawn(self._follow_plan())
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.fleet.close()

    def add_local(self, name: str, transport: Transport, address: str) -> None:
        """An engine of this command. It need not be listening yet."""
        self.fleet.add(Engine(name, LocalLink(name, transport, address), self.settings))

    def remove_local(self, name: str) -> None:
        """Undo `add_local`. The name is free again at once."""
        self.fleet.remove(self.fleet.members[name])

    def add_engine(self, url: str, kind: MemberKind = "engine") -> str:
        """A server elsewhere, or all those behind a DNS name. Returns the URL in its usual form."""
        url = normalize_url(url)
        with self.plan.edit() as plan:
            if plan.sources.setdefault(url, kind) != kind:
                raise Conflict(f"{url} is in the fleet already, as an {plan.sources[url]}", "url")
        self._plan_changed.set()
        return url

    def remove_engine(self, url: str) -> None:
        """It gets no new requests, and finishes those that it has."""
        with self.plan.edit() as plan:
            if plan.sources.pop(normalize_url(url), None) is None:
                if url in self.fleet.members:
                    raise InvalidRequest(f"{url} was not added by a URL of its own: drain it instead", "url")
                raise NotFound(f"{url} is not in the fleet, which has {', '.join(plan.sources) or 'no URL'}", "url")
        self._plan_changed.set()

    def set_strategy(self, spec: str) -> None:
        """For requests that arrive from now on."""
        strategy = load_strategy(spec)
        with self.plan.edit() as plan:
            plan.strategy, plan.strategy_changes = spec, plan.strategy_changes + 1
        self._strategy, self._strategy_changes = strategy, plan.strategy_changes

    async def settle(self) -> None:
        """Apply added and removed URLs now, and give new members a moment for their first health check."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SETTLE_SECONDS):
                await self.sources.follow(self.plan.read().sources)
                while any(member.state == "starting" for member in self.fleet.members.values()):
                    await self.fleet.changed.wait()

    async def sync(self) -> None:
        """Apply the URLs that another API worker has added or removed."""
        if not self.sources.follows(self.plan.read().sources):
            await self.settle()

    async def ready(self) -> None:
        """Wait until a request can be served, and every engine of this command or of a server's list has answered."""

        def awaited(engine: Engine) -> bool:
            return not engine.info and (engine.link.restarts or (engine.state == "starting" and bool(engine.model)))

        while not self.healthy or any(map(awaited, self.fleet.engines)):
            await self.fleet.changed.wait()

    async def wait_for(self, model: str) -> None:
        """Return once a model that a server offers is known and loaded there. It may be out of service all the same."""
        timeout = self.settings.queue_timeout
        try:
            async with asyncio.timeout(timeout):
                while (loading := self.fleet.wake(model)) or model not in self.models:
                    changed = self.fleet.changed
                    if loading and (refusal := await asyncio.shield(loading)):
                        raise refusal
                    await changed.wait()
        except TimeoutError:
            raise Unavailable(f"{model} was not loaded within {timeout:g} s (--queue-timeout)") from None

    @property
    def healthy(self) -> bool:
        """An engine that is catching up counts, since requests wait for it."""

        def serves(member: Member) -> bool:
            catching_up = isinstance(member, Engine) and member.state == "behind" and WEIGHTS not in member.stuck
            return catching_up or member.state in ("up", "unloaded")

        return not self.leaving and any(map(serves, self.fleet.members.values()))

    @property
    def models(self) -> dict[str, EngineInfo]:
        """By name. A model stays while its engines are down."""
        self.plan.read()
        return self.fleet.models

    def generate(self, requests: Sequence[Request], lease: str | None = None, patient: bool = True) -> Generation:
        """Start the choices of one client request, which are admitted together. Close the result in any case.

        `lease` names a reservation, and keeps the requests on its engine. A request that is not `patient` fails at
        once when no engine is in service.
        """
        strategy = self._current_strategy()
        if lease:
            strategy = self._pinned(lease)
        elif requests and requests[0].pooled and strategy in BUILT_IN.values():  # it has no KV to find or to move
            strategy = least_conn
        return Generation(requests, strategy, self.fleet, patient)

    def find(self, name_or_url: str) -> list[Member]:
        """A server's name or URL stands for all its models."""
        if members := self.sources.behind(name_or_url):
            return members
        if name_or_url in self.fleet.members:
            return [self.fleet.members[name_or_url]]
        with contextlib.suppress(SetupError):
            if members := self.sources.behind(normalize_url(name_or_url)):
                return members
        raise NotFound(f"{name_or_url} is not in the fleet, which has {', '.join(self.fleet.members)}", "engine")

    async def state(self) -> FleetState:
        await self.sync()
        await refresh(self.fleet.engines)
        strategy = self.plan.read().strategy
        split = self.models if strategy in SPLITTING else ()
        roles = {name: role for model in split for name, role in assigned_roles(self.fleet.serving(model)).items()}
        members = [describe_member(member, roles.get(name)) for name, member in self.fleet.members.items()]
        models = {model: describe_revisions(self.fleet, info) for model, info in self.models.items()}
        return FleetState(strategy=strategy, queued=len(self.fleet.queue), engines=members, models=models)

    async def metrics(self) -> list[Metric]:
        await refresh(self.fleet.engines)
        for model in self.fleet.models:  # a series is there before the first request, at 0
            QUEUE_WAIT.labels(model)
        return list(metric_families(self.fleet))

    async def leave(self, timeout: float = 30.0) -> None:
        """Tell other routers to move their requests, and return once each has fetched its KV or has finished."""
        self.leaving = True
        for generation in self.routed:
            generation.nudge()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self.routed:
                    await asyncio.sleep(0.02)

    def _pinned(self, lease: str) -> Strategy:
        async def pinned(request: Request, pool: Pool) -> Events:
            engine = await pool.pick(lease_holder(pool.engines, lease) if pool.engines else "any")
            async for event in engine.start_generate(request, lease):
                yield event

        return pinned

    def _current_strategy(self) -> Strategy:
        """It also takes in what other API workers have changed, so that a removed engine gets no request."""
        if not self.settings.shared_folder:
            return self._strategy
        plan = self.plan.read()
        if plan.sources != self.sources.urls:
            self.sources.adopt(plan.sources)
            self._plan_changed.set()
        if plan.strategy_changes != self._strategy_changes:
            self._strategy_changes = plan.strategy_changes
            try:
                self._strategy = load_strategy(plan.strategy)
            except SetupError as error:
                log.error("this worker keeps its strategy: %s", error.message)
        return self._strategy

    async def _follow_plan(self) -> None:
        while True:
            self._plan_changed.clear()
            self._current_strategy()
            await self.sources.follow(self.plan.read().sources)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.settings.dns_interval):
                    await self._plan_changed.wait()
