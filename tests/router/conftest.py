from collections.abc import Iterator

import pytest

from tests.router.fleets import Fleet, routed, serving
from tests.support.servers import Server


@pytest.fixture(scope="package")
def single() -> Iterator[Server]:
    """One undisturbed engine, whose replies are the right ones."""
    with serving() as server:
        yield server


@pytest.fixture(scope="package")
def remote() -> Iterator[Fleet]:
    with routed(2) as fleet:
        yield fleet


@pytest.fixture(scope="package")
def local() -> Iterator[Fleet]:
    with serving("--engines", 2, "--api-workers", 2, "--health-timeout", 2) as server:
        server.wait_until(lambda: "Baton is ready" in server.log)
        yield Fleet(server)


@pytest.fixture(params=["local", "remote"])
def fleet(request: pytest.FixtureRequest) -> Iterator[Fleet]:
    """Two engines in one `baton serve` with two API workers, then two servers behind `baton route`."""
    fleet: Fleet = request.getfixturevalue(request.param)
    fleet.wait_until_idle()
    yield fleet
    fleet.control("strategy", strategy="least-conn")
    fleet.wait_until_idle(timeout=25)  # less than a lease lasts, so that a forgotten one shows
