"""Run a function beside a real Ray cluster of two nodes, where nothing but loopback can be reached.

Left alone, a Ray head asks the clouds' metadata addresses who hosts it, and binds to the machine's outer address.
"""

import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

_ROOT = Path(__file__).parents[2]


def run_beside_ray(function: str, *arguments: object) -> None:
    """Call "module:function" with the cluster's address and the arguments, as strings. Each node has two CPUs."""
    # Its own process namespace too, so that no Ray process outlives the test.
    isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    isolated += ["--map-root-user"] if os.getuid() else []
    isolated += ["sh", "-c", 'ip link set lo up && "$@"', "-"]
    try:
        subprocess.run([*isolated, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Ray runs only in a network namespace, and none can be made here")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, for the paths of Ray's sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        env = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "HF_HUB_OFFLINE": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])),
        }
        command = [*isolated, sys.executable, "-m", __name__, function, *map(str, arguments)]
        subprocess.run(command, check=True, timeout=280, env={**os.environ, **env})


def _main(function: str, *arguments: str) -> None:
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=2, object_store_memory=80 << 20, include_dashboard=False)
    module, _, name = function.partition(":")
    getattr(import_module(module), name)(cluster.address, *arguments)
    sys.stdout.flush()
    os._exit(0)  # the namespace ends the cluster, far sooner than Ray would


if __name__ == "__main__":
    _main(*sys.argv[1:])
