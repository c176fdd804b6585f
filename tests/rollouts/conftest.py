from pathlib import Path

import pytest

from baton.rollouts import connect
from tests.rollouts.support import KEY, address, queue_server
from tests.support.models import tiny_llama
from tests.support.servers import running

SAMPLER = Path(__file__).parents[2] / "examples" / "longest_first.py"


@pytest.fixture(scope="package")
def shared_queue():
    with queue_server("--units", 2, "--sampler", f"{SAMPLER}:longest_first") as server:
        yield server


@pytest.fixture(scope="package")
def server():
    flags = "--engines", 2, "--threads", 1, "--kv-tokens", 4096, "--strategy", "round-robin"
    with running("serve", tiny_llama(), *flags, env={"BATON_CLUSTER_KEY": KEY}) as server:
        yield server


@pytest.fixture
def queue(shared_queue):
    """A client of an empty queue."""
    with connect(address(shared_queue)) as client:
        for partition in client.status()["partitions"]:
            client.clear(partition)
        yield client
