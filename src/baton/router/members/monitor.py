"""What a router knows of one engine: its health, its figures, and whether it has what the fleet has."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping

from baton.request.commands import (
    Described,
    EngineInfo,
    EngineStatus,
    GetInfo,
    GetStatus,
    Measured,
    Question,
    Remind,
    Reply,
    Role,
)
from baton.request.errors import BatonError, EngineLost
from baton.request.revisions import WEIGHTS, Hold, Revision
from baton.router.control.plan import FleetPlan, SharedPlan
from baton.router.links.link import Link
from baton.router.links.protocol import NotLoaded
from baton.router.members.member import Member, log
from baton.router.members.prefixes import PrefixIndex
from baton.router.members.tripwire import Tripwire
from baton.router.settings import RouterSettings

TOTALS = (
    "steps",
    "preemptions",
    "computed_tokens",
    "cached_tokens",
    "generated_tokens",
    "kv_sent_tokens",
    "kv_received_tokens",
    "drafted_tokens",
    "accepted_tokens",
    "evicted_tokens",
    "restored_tokens",
)


class MonitoredEngine(Member):
    """The router's side of `Engine`. None of it is part of the interface for strategies, except `role` and `load`."""

    def __init__(self, name: str, link: Link, settings: RouterSettings) -> None:
        super().__init__(name, settings, link.restarts)
        self.link = link
        link.on_lost, link.on_leaving = self._eject, self._leaves
        self.plan = SharedPlan(FleetPlan(""), None)  # the fleet's, once it belongs to one
        self.replaceable: Callable[[], bool] = lambda: False  # whether another engine could take its requests
        self.on_news: Callable[[str, Mapping[str, Revision]], None] = lambda model, revisions: None
        self.on_behind: Callable[[], object] = lambda: None
        self.info: EngineInfo | None = None  # kept while it is down
        self.status: EngineStatus | None = None  # None while it is down
        self.totals: Counter[str] = Counter()  # the `TOTALS` of its status, carried over restarts
        self.prefixes = PrefixIndex()
        self.stuck: set[str] = set()  # what it lacks and cannot get
        self._remedies: dict[str, str] = {}  # what is being done about each thing that it lacks
        self._unheard: Remind | None = None  # refused, as by a server with another cluster key
        self._tripwires: set[Tripwire] = set()  # of the calls in progress
        self._foreign_load = 0
        self._begun = 0
        self._probing = asyncio.Lock()
        self._last_totals: Counter[str] = Counter()

    @property
    def role(self) -> Role:
        return self.info.role if self.info else "both"

    @property
    def load(self) -> int:
        """Requests in progress, with those of other routers and API workers as of the last health check."""
        return self.active + self._foreign_load

    @property
    def model(self) -> str:
        return self.info.model if self.info else self.link.model

    @property
    def model_names(self) -> list[str]:
        return [self.model] if self.model else []

    @property
    def hold(self) -> Hold:
        return self.plan.current.holds.get(self.name, Hold())

    def worth_waiting_for(self, patient: bool) -> bool:
        return self.state in ("up", "behind") or (patient and self.hold.state != "draining")

    def has(self, item: str, wanted: Revision) -> bool:
        if not (self.status and self.info):
            return False
        own = self.status.revisions.get(item)
        return (own is not None and own.satisfies(wanted)) or not (wanted.content or item in self.info.adapters)

    def has_copy(self, item: str, wanted: Revision) -> bool:
        """It keeps none of what it was started with."""
        own = self.status.revisions.get(item) if self.status else None
        return bool(own and own.stamp and own.content and own.content == wanted.content)

    def lacking(self) -> dict[str, Revision]:
        """By adapter or `WEIGHTS`, what the fleet has and it has not. Nothing is known of one that is down."""
        wanted = self.plan.current.revisions.get(self.model, {}) if self.status else {}
        return {item: revision for item, revision in wanted.items() if not self.has(item, revision)}

    def serves(self, adapter: str) -> bool:
        """Whether it has the adapter as the fleet has it. One that is down is taken to come back with what it had."""
        if not adapter:
            return True
        wanted = self.plan.current.revision(self.model, adapter)
        if not self.info or adapter not in self.info.adapters or (wanted and not wanted.content):
            return False
        return not (wanted and self.status) or self.has(adapter, wanted)

    def gap(self, item: str) -> str:
        """In words, for something that it lacks."""
        wanted, own = self.lacking()[item], self.status.weight_version if self.status else 0
        if item != WEIGHTS:
            what = f"lacks the fleet's adapter {item}" if wanted.content else f"still has the adapter {item}"
        elif own == wanted.version:
            what = f"has other weights than the fleet's version {own}"
        else:
            what = f"has weight version {own}, and the fleet {wanted.version}"
        return f"{self.name} {what}" + (f": {self._remedies[item]}" if item in self._remedies else "")

    def explain(self, item: str, remedy: str, stuck: bool) -> None:
        if item in self.lacking() and remedy != self._remedies.get(item):
            self._remedies[item] = remedy
            self.stuck = self.stuck | {item} if stuck else self.stuck - {item}
            log.warning("%s", self.gap(item))
            self.on_change()

    def review(self) -> None:
        """The plan has changed. Its status may be older than that, so it is also asked again."""
        if self.state in ("up", "behind") and (self.lacking() or self.state == "behind"):
            self._judge()
            self.check_now()

    async def ask(self, command: Question) -> Reply:
        async with self.watched():
            return await self.link.call(command)

    @contextlib.asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """A block that ends with `EngineLost` if the engine freezes or is cut off."""
        if self.status is None:
            raise EngineLost(self.trouble or f"{self.name} is {self.state}")
        async with Tripwire() as tripwire:
            self._tripwires.add(tripwire)
            try:
                yield
            finally:
                self._tripwires.discard(tripwire)

    def interrupt(self, trouble: str) -> None:
        """End all calls in progress with `EngineLost`."""
        for tripwire in self._tripwires:
            tripwire.trip(EngineLost(trouble))

    async def refresh(self, patience: float) -> None:
        """Bring `status` up to date if that is quick. Ejection is left to the health checks."""
        with contextlib.suppress(TimeoutError, BatonError):
            async with asyncio.timeout(patience), self.watched():
                await self._probe()

    async def close(self) -> None:
        await self.link.close()

    async def _probe(self) -> None:
        async with self._probing:  # one at a time, so that an old status never replaces a newer one
            try:
                await self._read_status()
                if await self._remind():
                    await self._read_status()
            except NotLoaded:
                self._forget_status(f"{self.name} was unloaded")
                self._set_state("unloaded")
            else:
                self._judge()

    async def _read_status(self) -> None:
        ours = self.active - self._begun
        measured, info = await self.link.call(GetStatus("")), self.info
        assert isinstance(measured, Measured)
        status, known = measured.status, self.status
        if not (known and info) or info.fingerprint != status.fingerprint or known.revisions != status.revisions:
            described = await self.link.call(GetInfo(""))
            assert isinstance(described, Described)
            if not (known and info) or info.fingerprint != described.info.fingerprint:
                self.prefixes = PrefixIndex(described.info.kv_tokens)
            self.info = described.info
        self.status = status
        for name in TOTALS:
            now, last = getattr(status, name), self._last_totals[name]
            self.totals[name] += now - last if now >= last else now
            self._last_totals[name] = now
        # All that we had there at any time during the call may be in its count.
        self._foreign_load = max(0, status.running + status.waiting - (ours + self._begun))
        self.on_news(self.model, status.revisions | ({WEIGHTS: status.newest} if status.newest else {}))
        if status.hold.stamp > self.hold.stamp:
            with self.plan.edit() as plan:
                plan.holds[self.name] = max(status.hold, self.hold, key=lambda hold: hold.stamp)
        if self.info is not info:
            self.review()
            self.on_change()

    async def _remind(self) -> bool:
        """Tell a restarted engine of its pause or drain, and one that is behind that it is. True if there was need."""
        assert self.status
        self.plan.read()
        hold, own, newest = self.hold, self.status.hold, self.lacking().get(WEIGHTS)
        forgotten = own.stamp < hold.stamp and (own.state, own.finish_running) != (hold.state, hold.finish_running)
        reminder = Remind("", hold if forgotten else None, None if newest == self.status.newest else newest)
        if not (reminder.hold or reminder.newest) or not self.link.takes_commands or reminder == self._unheard:
            return False
        try:
            await self.link.call(reminder)
        except EngineLost:
            raise
        except BatonError as error:
            log.warning("%s cannot be reminded of its state: %s", self.name, error.message)
            self._unheard = reminder
        return True

    def _judge(self) -> None:
        if self.status is None:
            return
        lacking = self.lacking()
        self.stuck &= lacking.keys()
        self._remedies = {item: remedy for item, remedy in self._remedies.items() if item in lacking}
        self._set_state("draining" if self.status.state == "draining" else "behind" if WEIGHTS in lacking else "up")
        if lacking:
            self.on_behind()

    def _leaves(self) -> bool:
        self._set_state("draining")
        return self.replaceable()

    def _fell_silent(self) -> None:
        if self.status or not self.link.restarts:  # otherwise it is still loading its model
            super()._fell_silent()

    def _eject(self, trouble: str) -> None:
        self._forget_status(trouble)
        super()._eject(trouble)

    def _forget_status(self, trouble: str) -> None:
        self.status, self._foreign_load, self.stuck, self._remedies, self._unheard = None, 0, set(), {}, None
        self.interrupt(trouble)
