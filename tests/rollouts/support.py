"""Start a queue as a user would."""

import contextlib
from collections.abc import Iterator

from tests.support.servers import Server, running

KEY = "cluster"


@contextlib.contextmanager
def queue_server(*flags: object, **options) -> Iterator[Server]:
    with running("rollouts", "serve", *flags, ready=lambda server: "is ready" in server.log, **options) as server:
        yield server


def address(server: Server) -> str:
    return f"tcp://127.0.0.1:{server.port}"
