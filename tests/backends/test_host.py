import os
import subprocess
import sys

import pytest

from baton.backends.host import usable_memory, usable_threads


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write


def test_threads_follow_the_affinity_mask_and_skip_sibling_threads(machine):
    assert usable_threads(machine({})) == 8
    siblings = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)
    }
    assert usable_threads(machine(siblings)) == 4


def test_threads_follow_the_tightest_quota_of_cgroup_v2(machine):
    files = {"proc/self/cgroup": "0::/pod/box\n", "sys/fs/cgroup/pod/box/cpu.max": "max 100000"}
    assert usable_threads(machine(files)) == 8
    assert usable_threads(machine({"sys/fs/cgroup/pod/cpu.max": "250000 100000"})) == 3


def test_threads_follow_the_quota_of_cgroup_v1(machine):
    folder = "sys/fs/cgroup/cpu,cpuacct"
    files = {"proc/self/cgroup": "3:cpu,cpuacct:/box\n", f"{folder}/cpu.cfs_period_us": "100000"}
    assert usable_threads(machine({**files, f"{folder}/cpu.cfs_quota_us": "-1"})) == 8
    assert usable_threads(machine({f"{folder}/cpu.cfs_quota_us": "50000"})) == 1


def test_memory_follows_the_cgroup_limit(machine):
    files = {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "9000"}
    assert usable_memory(machine({**files, "sys/fs/cgroup/memory.stat": "anon 2000\nfile 5000\n"})) == 7000


def test_a_limit_on_the_address_space_counts():
    code = (
        "import psutil, resource; from baton.backends.host import usable_memory; "
        "limit = psutil.Process().memory_info().vms + 10**8; resource.setrlimit(resource.RLIMIT_AS, (limit, limit)); "
        "print(usable_memory())"
    )
    assert 0 < int(subprocess.check_output([sys.executable, "-c", code])) <= 10**8
