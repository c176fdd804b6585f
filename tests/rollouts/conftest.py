from pathlib import Path

import pytest

from baton.rollouts import connect
from tests.rollouts.support import address, queue_server

SAMPLER = Path(__file__).parents[2] / "examples" / "longest_first.py"


@pytest.fixture(scope="package")
def shared_queue():
    with queue_server("--units", 2, "--sampler", f"{SAMPLER}:longest_first") as server:
        yield server


@pytest.fixture
def queue(shared_queue):
    """A client of an empty queue."""
    with connect(address(shared_queue)) as client:
        for partition in client.status()["partitions"]:
            client.clear(partition)
        yield client
