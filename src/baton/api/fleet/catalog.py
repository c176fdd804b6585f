"""The models of `baton route`: all that its servers offer, whether or not they have them loaded."""

from collections.abc import Sequence

from baton.api.catalog import Catalog, CatalogEntry
from baton.router import Router


class OfferedCatalog(Catalog):
    """`configured` only adds aliases."""

    def __init__(self, router: Router, configured: Sequence[CatalogEntry] = ()) -> None:
        super().__init__()
        self._router = router
        self._aliases = {entry.name: entry.aliases for entry in configured}
        router.sources.on_offers = self._list
        self._list()

    async def hold(self, call_number: int, model: str) -> None:
        """The server that generates keeps it loaded."""
        await self._router.wait_for(model)

    def _list(self) -> None:
        self.entries = {
            name: CatalogEntry(name, (*offer.aliases, *self._aliases.get(name, ())), offer.adapters)
            for name, offer in self._router.sources.offers.items()
        }
