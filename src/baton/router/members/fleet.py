"""Who belongs to the fleet, as URLs come and go and their DNS answers change."""

import asyncio
from collections import Counter
from collections.abc import Coroutine, Iterable
from typing import Any, Literal, TypeVar

from baton.router.addresses import Address, resolve
from baton.router.dispatch.permits import PermitQueue
from baton.router.members.engine import Engine
from baton.router.members.member import Member, log
from baton.router.settings import RouterSettings

T = TypeVar("T")
Kind = Literal["engine", "upstream"]

DNS_TIMEOUT = 5.0


class Fleet:
    def __init__(self, settings: RouterSettings) -> None:
        self.members: dict[str, Member] = {}
        self.engines: list[Engine] = []
        self.queue = PermitQueue(settings, lambda: list(self.members.values()))
        self.changed = asyncio.Event()  # set, and replaced, at every change
        self.departed: Counter[str] = Counter()  # the totals of engines that have left
        self.sources: dict[str, Kind] = {}  # by URL
        self._settings = settings
        self._addresses: dict[str, list[Address]] = {}  # the last answer for each URL
        self._unresolved: set[str] = set()
        self._remote: set[str] = set()
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    def serving(self, model: str) -> list[Engine]:
        """In service or not. No name means any model."""
        return [engine for engine in self.engines if engine.info and model in (engine.info.model, "")]

    def behind(self, url: str) -> list[Member]:
        return [self.members[a.name] for a in self._addresses.get(url, ()) if a.name in self.members]

    def follows(self, sources: dict[str, Kind]) -> bool:
        """Whether these are its URLs, and none still waits for its first look-up."""
        return sources == self.sources and all(self._addresses[url] or url in self._unresolved for url in sources)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a task that ends, at the latest, with the fleet."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def add(self, member: Member) -> None:
        self.members[member.name] = member
        member.on_change = self._announce
        self._watches[member.name] = self.spawn(member.watch())
        self._announce()

    def remove(self, member: Member) -> None:
        """At once. Requests that it still has go on elsewhere."""
        log.info("%s has left the fleet", member.name)
        if isinstance(member, Engine):
            self.departed += member.totals
            member.interrupt(f"{member.name} has left the fleet")
        self._remote.discard(member.name)
        del self.members[member.name]
        self._watches.pop(member.name).cancel()
        self.spawn(member.close())
        self._announce()

    async def follow(self, sources: dict[str, Kind]) -> None:
        """Make the remote members those behind these URLs. One that is gone finishes its requests first."""
        self.adopt(sources)
        await asyncio.gather(*(self._look_up(url) for url in sources))
        self.adopt(self.sources)  # the latest, since calls may overlap

    def adopt(self, sources: dict[str, Kind]) -> None:
        """As `follow`, but at once: a URL that has not been looked up has no members yet."""
        self.sources = sources
        self._addresses = {url: self._addresses.get(url, []) for url in self.sources}
        wanted = {a.name: (a, kind) for url, kind in self.sources.items() for a in self._addresses[url]}
        for name, (address, kind) in wanted.items():
            if name not in self.members:
                self._remote.add(name)
                self.add(self._connect(address, kind))
        for member in [self.members[name] for name in self._remote]:
            if member.leaving == (member.name in wanted):
                member.set_leaving(not member.leaving)
            if member.leaving and member.idle:
                self.remove(member)

    async def close(self) -> None:
        while self._tasks:  # a task may start another as it ends
            await _cancel(self._tasks)
        await asyncio.gather(*(member.close() for member in self.members.values()))

    async def _look_up(self, url: str) -> None:
        try:
            async with asyncio.timeout(DNS_TIMEOUT):
                self._addresses[url] = await resolve(url)
            self._unresolved.discard(url)
        except OSError as error:  # the last answer stands; health checks find out whether it is still true
            if url not in self._unresolved:
                log.warning("cannot resolve %s, and will keep trying: %s", url, error)
            self._unresolved.add(url)

    def _connect(self, address: Address, kind: Kind) -> Member:
        # Imported here because aiohttp takes a fifth of a second, and local engines do without it.
        from baton.router.links.remote import RemoteLink
        from baton.router.members.upstream import Upstream

        if kind == "upstream":
            return Upstream(address, self._settings)
        engine = Engine(address.name, RemoteLink(address, self._settings), self._settings)
        engine.replaceable = lambda: any(o.state == "up" for name in engine.model_names for o in self.serving(name))
        return engine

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
