"""From URLs to members, as URLs come and go, their DNS answers change, and servers list their models."""

import asyncio
from collections.abc import Callable
from functools import partial

from baton.router.addresses import Address, resolve
from baton.router.control.plan import MemberKind
from baton.router.links.protocol import Offer
from baton.router.members.engine import Engine
from baton.router.members.fleet import Fleet
from baton.router.members.member import Member, log

DNS_TIMEOUT = 5.0


class Sources:
    """A server is the member HOST:PORT for its first model, and HOST:PORT/MODEL for each of its others."""

    def __init__(self, fleet: Fleet) -> None:
        self.urls: dict[str, MemberKind] = {}
        self.on_offers: Callable[[], None] = lambda: None
        self._fleet = fleet
        self._addresses: dict[str, list[Address]] = {}  # the last answer for each URL
        self._unresolved: set[str] = set()
        self._origins: dict[str, tuple[str, Address]] = {}  # each remote member's URL and server
        self._offers: dict[str, tuple[str, list[Offer]]] = {}  # each server's first model, and all of them

    @property
    def offers(self) -> dict[str, Offer]:
        return {offer.name: offer for _, offers in self._offers.values() for offer in offers}

    def behind(self, url: str) -> list[Member]:
        """Also for the URL or name of one server among those of a DNS name."""
        origins = self._origins.items()
        return [self._fleet.members[name] for name, (source, at) in origins if url in (source, at.url, at.name)]

    def follows(self, urls: dict[str, MemberKind]) -> bool:
        """Whether these are its URLs, and none still waits for its first look-up."""
        return urls == self.urls and all(self._addresses[url] or url in self._unresolved for url in urls)

    async def follow(self, urls: dict[str, MemberKind]) -> None:
        """Make the remote members those behind these URLs. One that is gone finishes its requests first."""
        self.adopt(urls)
        await asyncio.gather(*(self._look_up(url) for url in urls))
        self.adopt(self.urls)  # the latest, since calls may overlap

    def adopt(self, urls: dict[str, MemberKind]) -> None:
        """As `follow`, but at once: a URL that has not been looked up has no members yet."""
        self.urls = urls
        self._addresses = {url: self._addresses.get(url, []) for url in urls}
        wanted: dict[str, tuple[str, Address, str]] = {}
        for url, addresses in self._addresses.items():
            for address in addresses:
                first, offers = self._offers.get(address.name, ("", []))
                wanted[address.name] = url, address, ""
                wanted |= {f"{address.name}/{o.name}": (url, address, o.name) for o in offers if o.name != first}
        for name, (url, address, model) in wanted.items():
            self._origins[name] = url, address
            if name not in self._fleet.members:
                self._fleet.add(self._connect(name, address, urls[url], model))
        for member in [self._fleet.members[name] for name in self._origins]:
            if member.leaving == (member.name in wanted):
                member.set_leaving(not member.leaving)
            if member.leaving and member.idle:
                self._forget(member, wanted_server=self._origins[member.name][1].name in wanted)

    async def _look_up(self, url: str) -> None:
        try:
            async with asyncio.timeout(DNS_TIMEOUT):
                self._addresses[url] = await resolve(url)
            self._unresolved.discard(url)
        except OSError as error:  # the last answer stands; health checks find out whether it is still true
            if url not in self._unresolved:
                log.warning("cannot resolve %s, and will keep trying: %s", url, error)
            self._unresolved.add(url)

    def _connect(self, name: str, address: Address, kind: MemberKind, model: str) -> Member:
        # Imported here because aiohttp takes a fifth of a second, and local engines do without it.
        from baton.router.links.remote import RemoteLink
        from baton.router.members.upstream import Upstream

        settings = self._fleet.settings
        if kind == "upstream":
            return Upstream(address, settings)
        on_offers = None if model else partial(self._take_offers, name)
        return Engine(name, RemoteLink(address, settings, model, on_offers), settings)

    def _take_offers(self, server: str, first: str, offers: list[Offer]) -> None:
        if server in self._origins and self._offers.get(server) != (first, offers):
            self._offers[server] = first, offers
            self.adopt(self.urls)
            self.on_offers()

    def _forget(self, member: Member, wanted_server: bool) -> None:
        url, _ = self._origins.pop(member.name)
        self._offers.pop(member.name, None)
        self.on_offers()
        # An address that has left a name's answers is mostly a pod, which comes back under another.
        self._fleet.remove(member, replaced=url in self.urls and not wanted_server)
        if member.name in self._fleet.plan.current.holds:  # its address may go to another server
            with self._fleet.plan.edit() as plan:
                plan.holds.pop(member.name, None)
