"""Prefixes on disk, which outlive eviction and restarts. It only ever fills a cache, so any fault costs only time."""

from baton.engine.disk.tier import DiskTier

__all__ = ["DiskTier"]
