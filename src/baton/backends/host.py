"""How much of this machine the process may use, which in a container is less than it can see."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_threads(root: Path = Path("/")) -> int:
    """Physical cores in the affinity mask, within the cgroup's quota."""
    if hasattr(os, "sched_getaffinity"):
        topology = root / "sys/devices/system/cpu"
        cpus = os.sched_getaffinity(0)
        cores = len({tuple(_words(topology / f"cpu{cpu}/topology/thread_siblings_list")) or cpu for cpu in cpus})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for folder in _cgroups(root, "cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, cores)


def usable_memory(root: Path = Path("/")) -> int:
    """Bytes that this process can still take, within its cgroups' limits and its own (ulimit)."""
    available: int = psutil.virtual_memory().available
    for folder in _cgroups(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            statistics = _words(folder / "memory.stat")
            held = dict(zip(statistics[::2], statistics[1::2], strict=False))  # file pages can be reclaimed
            available = min(available, int(limit[0]) - int(held.get("anon") or held.get("total_rss") or 0))
    used = psutil.Process().memory_info()
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", 0))):
        if (allowed := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            available = min(available, allowed - taken)
    return max(0, available)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 2 or version 1."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
