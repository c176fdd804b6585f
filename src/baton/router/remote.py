"""These names have moved to `baton.router.links.http`."""

from baton.router.links.http import CONNECT_SECONDS, describe

__all__ = ["CONNECT_SECONDS", "describe"]
