import shutil
import subprocess
import sys
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]


def test_a_stream_survives_a_network_partition():
    probe = "mount -t tmpfs none /run && ip netns add a && ip link add br0 type bridge && ip link add type veth"
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "sh", "-c", probe], capture_output=True).returncode:
        pytest.skip("this machine does not allow network namespaces")
    command = [*UNSHARE, sys.executable, "-m", "tests.router.partition", "3"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
