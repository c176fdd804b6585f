"""Flags that several commands share. A command takes a whole group as one parameter."""

import os
import socket
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import typer

from baton.api.keys import ApiKey
from baton.api.settings import HttpSettings
from baton.cli.config_file import ConfigFile
from baton.cli.config_keys import KeySource
from baton.request.errors import SetupError
from baton.wire import TransportName
from baton.workers.descriptors import raise_descriptor_limit
from baton.workers.logs import configure_logging

_DEFAULTS = HttpSettings()
_BASE_DESCRIPTORS, _DESCRIPTORS_A_PROCESS = 96, 16


def flag(panel: str, text: str, *names: str, **options: Any) -> Any:
    """An option, under the heading `panel` in --help."""
    return typer.Option(*names, help=text, rich_help_panel=panel, **options)


def cluster_key() -> str | None:
    """Only a variable, because other users of the machine can read a command line."""
    return os.environ.get("BATON_CLUSTER_KEY") or None


def spread(device: str | None, count: int) -> list[str]:
    """A device for each of `count` workers. They take turns at the list in --device, or else at the GPUs."""
    devices = [name.strip() for name in (device or "cpu").split(",")]
    if device in (None, "cuda"):
        from baton.backends import gpu_count

        devices = [f"cuda:{index}" for index in range(gpu_count())] or devices
    return [devices[index % len(devices)] for index in range(count)]


@dataclass(frozen=True)
class HttpFlags:
    host: Annotated[str, flag("HTTP", "Where to listen; 0.0.0.0 is everywhere.")] = "127.0.0.1"
    port: Annotated[int, flag("HTTP", "0 takes a free one.", min=0, max=65535)] = 8000
    api_keys: Annotated[list[str] | None, flag("HTTP", "Require this key. Repeatable.", "--api-key")] = None
    cors_origin: Annotated[list[str] | None, flag("HTTP", "Allow pages from this origin, or *. Repeatable.")] = None
    max_body_bytes: Annotated[int, flag("HTTP", "The largest request.", min=1)] = _DEFAULTS.max_body_bytes
    stall_timeout: Annotated[
        float, flag("HTTP", "Seconds until a client that stopped reading is dropped.", min=0.1)
    ] = _DEFAULTS.stall_timeout
    drain_timeout: Annotated[float, flag("HTTP", "Seconds that running requests get after SIGTERM.", min=0)] = (
        _DEFAULTS.drain_timeout
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], flag("Logs", "The least to log.")] = "info"
    log_format: Annotated[Literal["text", "json"], flag("Logs", "One line a record, either way.")] = "text"

    @property
    def api_key(self) -> str | None:
        """The first, which is also the one that is sent to other servers."""
        return next(filter(None, self.api_keys or ()), None)

    def settings(self, keys: tuple[ApiKey, ...] | None = None) -> HttpSettings:
        return HttpSettings(
            keys=KeySource(self.api_keys or (), ConfigFile()).keys if keys is None else keys,
            cluster_key=cluster_key(),
            cors_origins=tuple(self.cors_origin or ()),
            max_body_bytes=self.max_body_bytes,
            stall_timeout=self.stall_timeout,
            drain_timeout=self.drain_timeout,
        )

    def start_logging(self) -> None:
        os.environ.update(BATON_LOG_LEVEL=self.log_level, BATON_LOG_FORMAT=self.log_format)
        configure_logging("baton")

    def listen(self, processes: int = 2) -> socket.socket:
        """Call it before anything slow, so that a busy port or too low a limit on files is known at once."""
        raise_descriptor_limit(_BASE_DESCRIPTORS + _DESCRIPTORS_A_PROCESS * processes)
        try:
            found = socket.getaddrinfo(self.host.strip("[]"), self.port, type=socket.SOCK_STREAM)
            family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            both = address[0] == "::" and socket.has_dualstack_ipv6()
            return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=both)
        except (OSError, UnicodeError) as error:
            known = isinstance(error, OSError) and (error.errno or 0) > 0
            reason = os.strerror(error.errno) if known else error  # type: ignore[union-attr,arg-type]
            raise SetupError(f"cannot listen on {self.host}:{self.port}: {reason}; see --host and --port") from error


@dataclass(frozen=True)
class ProcessFlags:
    api_workers: Annotated[int, flag("Processes", "Processes that serve HTTP.", min=1)] = 1
    transport: Annotated[TransportName, flag("Processes", "What carries messages between processes.")] = "zmq"
    step_timeout: Annotated[
        float, flag("Processes", "Seconds without progress until a worker is restarted; 0 is never.", min=0)
    ] = 60
