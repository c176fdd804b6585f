"""The models that a server was told to serve, whether or not they are loaded now."""

from collections.abc import Sequence

from msgspec import Struct


class CatalogEntry(Struct, frozen=True):
    name: str
    aliases: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()  # those that load with it
    stays: bool = True  # it is never unloaded


class Catalog:
    """This one loads nothing. It is empty where a server has only what its engines say they have."""

    def __init__(self, entries: Sequence[CatalogEntry] = ()) -> None:
        self.entries = {entry.name: entry for entry in entries}

    async def hold(self, call_number: int, model: str) -> None:
        """Wait until `model` is loaded, and keep it so until `release`. Raises `Unavailable`."""

    def release(self, call_number: int) -> None:
        """The call has ended, whether or not it held a model."""
