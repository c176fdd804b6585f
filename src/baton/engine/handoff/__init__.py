"""Moves KV from engine to engine. It only ever fills a cache, so a transfer that fails costs time and nothing else."""

from pathlib import Path

from baton.engine.config import EngineConfig
from baton.engine.handoff.chunk import Chunk
from baton.engine.handoff.receiver import Receiver
from baton.engine.handoff.sender import Sender
from baton.engine.jobs import Jobs
from baton.engine.runner import Runner
from baton.request.errors import SetupError
from baton.wire import create_transport


def open_handoff(config: EngineConfig, folder: Path, jobs: Jobs, runner: Runner) -> tuple[Sender, Receiver]:
    """Without a cluster key, only the engines that share `folder` can reach each other."""
    addresses = [f"ipc://{folder / config.name}.kv"]
    if config.cluster_key:
        host = config.advertise_host or "127.0.0.1"
        if host in ("0.0.0.0", "::"):
            raise SetupError(f"--advertise-host must be an address at which other hosts reach this one, not {host}")
        addresses.append(f"tcp://{host}:0")
    transport = create_transport("zmq", key=config.cluster_key, encrypt=not config.trusted_network)
    listeners = [transport.listen(address, Chunk) for address in addresses]
    return Sender(transport, folder, jobs, runner), Receiver(listeners, jobs, runner, config.lease_seconds)
