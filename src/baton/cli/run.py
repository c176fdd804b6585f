"""`baton run`: this process starts the workers of a user's service and its API workers, and watches them."""

from typing import Annotated

import typer

from baton.cli.front import announce, serve_until_signal, start_api_workers
from baton.cli.options import HttpFlags, ProcessFlags, flag, spread
from baton.service.config import FrontConfig, WorkerConfig
from baton.workers import Supervisor, Worker


def run(
    service: Annotated[str, typer.Argument(metavar="FILE.py:CLASS", help="A subclass of baton.Service or baton.Loop.")],
    http: HttpFlags,
    processes: ProcessFlags,
    workers: Annotated[int, flag("Processes", "Copies of the service.", min=1)] = 1,
    device: Annotated[
        str | None, flag("Processes", "What setup gets. Workers take turns at a list: a,b. Default: the GPUs, or cpu.")
    ] = None,
    max_requests: Annotated[
        int, flag("HTTP", "Open requests from each API worker to each worker; more get a 429.", min=1)
    ] = 1024,
) -> None:
    """Serve your own model at POST /predict.

    \b
    Examples:
      baton run examples/embed.py:Embed
      baton run counter.py:Counter --workers 4 --api-workers 2

    Every flag is also a variable: --api-workers is BATON_API_WORKERS.
    """
    http.start_logging()
    with http.listen() as listener, Supervisor() as supervisor:
        supervisor.catch_signals()
        devices = spread(device, workers)
        copies = [
            Worker(
                f"worker-{index}",
                "baton.service.worker:run",
                WorkerConfig(service, device, processes.transport),
                stall_timeout=processes.step_timeout,
            )
            for index, device in enumerate(devices)
        ]
        front = FrontConfig(supervisor.start(copies), processes.transport, max_requests, http.settings())
        names = start_api_workers(supervisor, "baton.service.front:run", front, listener, processes.api_workers)

        def on_ready(transports: dict[str, str]) -> None:
            where = f"{workers} on {', '.join(sorted(set(devices)))}, over {transports['worker-0']}"
            announce(listener, http, {"service": service, "workers": where}, "/predict", {})

        serve_until_signal(supervisor, names, listener, http, on_ready)
