"""Gives back to the system what large requests leave behind."""

import asyncio
import ctypes
import gc
from typing import NoReturn

import psutil

_LONGEST_PAUSE = 8  # seconds
_GROWTH_BYTES = 32 << 20


async def return_memory() -> NoReturn:
    """glibc keeps freed memory until it is asked for it, and an idle Python never collects the cycles of an error."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    process = psutil.Process()
    gc.freeze()  # modules stay anyway, and without them a collection is brief
    floor = tidied = process.memory_info().rss
    pause = waited = 1
    while True:
        await asyncio.sleep(1)
        size, waited = process.memory_info().rss, waited + 1
        floor = min(floor, size)
        if size > tidied + _GROWTH_BYTES:  # the request may still be at work, so the first try comes a second later
            tidied, pause, waited = size, 1, 0
        elif size > floor + _GROWTH_BYTES and waited >= pause:
            gc.collect()
            if trim:
                await asyncio.to_thread(trim, 0)
            tidied, pause, waited = process.memory_info().rss, min(2 * pause, _LONGEST_PAUSE), 0
