"""Fresh pages cost more than receiving the bytes that fill them, so units and clients keep freed memory a while."""

import asyncio
import ctypes
import weakref

import numpy as np

from baton.rollouts.messages import Bytes

KEEP_SECONDS = 5
_LARGE_BYTES = 32 << 20  # glibc can be made to reuse anything smaller

# A unit has one heap of huge pages, which shrinks only in `return_free_memory`, or by a gigabyte at once.
_MALLOC = {"hugetlb": 1, "arena_max": 1, "mmap_threshold": _LARGE_BYTES, "top_pad": 16 << 20, "trim_threshold": 1 << 30}
UNIT_ENV = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())}


def return_free_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Buffers:
    """A client's memory for batches. A large buffer serves again once the last view of it has been collected."""

    def __init__(self) -> None:
        self._spare: dict[int, Bytes] = {}  # by id
        # Once glibc has freed a block this large, it reuses the memory of replies instead of faulting in new pages.
        np.empty(_LARGE_BYTES * 3 // 4, np.uint8)

    def get(self, size: int) -> Bytes:
        if size < _LARGE_BYTES:
            return np.empty(size, np.uint8)
        if fitting := [key for key, spare in self._spare.items() if size <= len(spare) <= size * 5 // 4]:
            memory = self._spare.pop(fitting[0])
        else:
            self._spare.clear()
            memory = np.empty(size, np.uint8)
        # Made from a memoryview, it is the `base` of all its views, so it lives as long as any of them.
        buffer = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(buffer, asyncio.get_running_loop().call_soon_threadsafe, self._keep, memory).atexit = False
        return buffer

    def _keep(self, memory: Bytes) -> None:
        self._spare[id(memory)] = memory
        asyncio.get_running_loop().call_later(KEEP_SECONDS, self._spare.pop, id(memory), None)
