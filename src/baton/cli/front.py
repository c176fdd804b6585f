"""The parent's side of a command that serves HTTP: start the API workers, say where, and stop in order."""

import contextlib
import json
import logging
import shlex
import socket
from collections.abc import Callable, Mapping
from typing import Any

from baton.cli.options import HttpFlags
from baton.workers import Supervisor, Worker, metrics
from baton.workers.logs import json_logs

log = logging.getLogger(__name__)

_EXIT_SECONDS = 5


def start_api_workers(
    supervisor: Supervisor, target: str, config: object, listener: socket.socket, count: int
) -> list[str]:
    """Returns their names. They share `listener`, which outlives them, so no client is refused during a restart."""
    env = {metrics.VARIABLE: str(supervisor.subfolder("metrics"))} if count > 1 else {}
    workers = [Worker(f"api-{index}", target, config, env=env, sockets=[listener]) for index in range(count)]
    supervisor.start(workers)
    return [worker.name for worker in workers]


def serve_until_signal(
    supervisor: Supervisor,
    api_workers: list[str],
    listener: socket.socket,
    http: HttpFlags,
    on_ready: Callable[[dict[str, Any]], None],
) -> None:
    """`on_ready` gets what `Supervisor.wait_ready` returns."""
    with contextlib.suppress(KeyboardInterrupt):  # some API workers may have requests before all are ready
        on_ready(supervisor.wait_ready())
        supervisor.run()
    log.info("stopping: running requests get %g s; a second signal ends them now", http.drain_timeout)
    listener.close()
    # An API worker drains twice: first what other routers sent it, then its own clients.
    supervisor.stop(api_workers, 2 * http.drain_timeout + _EXIT_SECONDS)
    supervisor.stop(timeout=_EXIT_SECONDS)


def announce(
    listener: socket.socket, http: HttpFlags, facts: Mapping[str, str], path: str, body: object, keyed: bool = False
) -> None:
    """End the start-up with the facts, the URL, and a request to paste that posts `body`, if any, to `path`."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if json_logs():
        log.info("ready", extra={"fields": {"message": "ready", "url": url, **facts}})
        return
    curl = f"curl -N {url}{path}"
    if keyed or http.api_key:
        curl += ' -H "Authorization: Bearer $BATON_API_KEY"'
    if body is not None:
        curl += f" -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
    lines = [f"  {name:<10}" + value.replace("\n", "\n" + 12 * " ") for name, value in facts.items()]
    print("", f"Baton is ready at {url}", "", *lines, "", f"  {curl}", "", sep="\n", flush=True)
