"""The one path from a front end to engines, whether there is one or a fleet."""

import asyncio
import contextlib
import zlib
from collections.abc import Sequence
from types import TracebackType

from msgspec.structs import replace
from prometheus_client import Metric

from baton.request.commands import EngineInfo
from baton.request.errors import Conflict, InvalidRequest, NotFound, SetupError, Unavailable
from baton.request.generation import Request
from baton.router.addresses import normalize_url
from baton.router.control.commands import refresh
from baton.router.control.plan import FleetPlan, SharedPlan
from baton.router.dispatch.generation import Generation
from baton.router.dispatch.loading import load_strategy
from baton.router.dispatch.pool import Pool
from baton.router.links.local import LocalLink
from baton.router.members.engine import Engine
from baton.router.members.fleet import Fleet, Kind
from baton.router.members.member import Member, log
from baton.router.report import FleetState, assigned_roles, describe_member, metric_families
from baton.router.settings import RouterSettings
from baton.router.strategies import SPLITTING, Events, Strategy
from baton.wire import Transport

SETTLE_SECONDS = 2.0


class Router:
    """Use it in an `async with` block, on one event loop."""

    def __init__(self, settings: RouterSettings | None = None) -> None:
        self.settings = settings = settings or RouterSettings()
        self.fleet = Fleet(settings)
        self.plan = SharedPlan(FleetPlan(settings.strategy), settings.shared_folder)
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

    def add_engine(self, url: str, kind: Kind = "engine") -> str:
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
                await self.fleet.follow(self.plan.read().sources)
                while any(member.state == "starting" for member in self.fleet.members.values()):
                    await self.fleet.changed.wait()

    async def catch_up(self) -> None:
        """Apply the URLs that another API worker has added or removed."""
        if not self.fleet.follows(self.plan.read().sources):
            await self.settle()

    async def ready(self) -> None:
        """Wait until a request can be served, and every engine of this command has answered."""
        while not self.healthy or any(engine.link.restarts and not engine.info for engine in self.fleet.engines):
            await self.fleet.changed.wait()

    @property
    def healthy(self) -> bool:
        return not self.leaving and any(member.state == "up" for member in self.fleet.members.values())

    @property
    def models(self) -> dict[str, EngineInfo]:
        """By name, with the context that all of a model's engines have. A model stays while its engines are down."""
        models: dict[str, EngineInfo] = {}
        for engine in sorted(self.fleet.engines, key=lambda engine: engine.state != "up"):
            if engine.info and engine.info.context < models.setdefault(engine.info.model, engine.info).context:
                models[engine.info.model] = replace(models[engine.info.model], context=engine.info.context)
        return models

    def generate(self, requests: Sequence[Request], lease: str | None = None, patient: bool = True) -> Generation:
        """Start the choices of one client request, which are admitted together. Close the result in any case.

        `lease` names a reservation, and keeps the requests on its engine. A request that is not `patient` fails at
        once when no engine is in service.
        """
        return Generation(requests, self._pinned(lease) if lease else self._current_strategy(), self.fleet, patient)

    def lease_holder(self, name: str, model: str = "") -> Engine:
        """The engine for a lease of this name. Every API worker comes to the same answer without being told."""
        engines = [engine for engine in self.fleet.serving(model) if engine.state == "up"]
        decoders = [engine for engine in engines if engine.role != "prefill"] or engines
        if not decoders:
            raise Unavailable("no engine is in service")
        return sorted(decoders, key=lambda engine: engine.name)[zlib.crc32(name.encode()) % len(decoders)]

    def find(self, name_or_url: str) -> list[Member]:
        if name_or_url in self.fleet.members:
            return [self.fleet.members[name_or_url]]
        with contextlib.suppress(SetupError):
            url = normalize_url(name_or_url)
            named = [member for member in self.fleet.members.values() if url.endswith(f"//{member.name}")]
            if members := self.fleet.behind(url) or named:
                return members
        raise NotFound(f"{name_or_url} is not in the fleet, which has {', '.join(self.fleet.members)}", "engine")

    async def state(self) -> FleetState:
        await self.catch_up()
        await refresh(self.fleet.engines)
        strategy = self.plan.read().strategy
        split = self.models if strategy in SPLITTING else ()
        roles = {name: role for model in split for name, role in assigned_roles(self.fleet.serving(model)).items()}
        members = [describe_member(member, roles.get(name)) for name, member in self.fleet.members.items()]
        return FleetState(strategy=strategy, queued=len(self.fleet.queue), engines=members)

    async def metrics(self) -> list[Metric]:
        await refresh(self.fleet.engines)
        return list(metric_families(list(self.fleet.members.values()), len(self.fleet.queue), self.fleet.departed))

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
            engine = await pool.pick(self.lease_holder(lease, request.model) if pool.engines else "any")
            async for event in engine.start_generate(request, lease):
                yield event

        return pinned

    def _current_strategy(self) -> Strategy:
        """It also takes in what other API workers have changed, so that a removed engine gets no request."""
        if not self.settings.shared_folder:
            return self._strategy
        plan = self.plan.read()
        if plan.sources != self.fleet.sources:
            self.fleet.adopt(plan.sources)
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
            await self.fleet.follow(self.plan.read().sources)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.settings.dns_interval):
                    await self._plan_changed.wait()
