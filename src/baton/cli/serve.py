"""`baton serve`: this process starts engines and API workers, and watches them."""

import contextlib
import ipaddress
import logging
import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import typer

from baton.cli.config_file import ConfigOption
from baton.cli.config_keys import KeySource
from baton.cli.front import announce, serve_until_signal, start_api_workers
from baton.cli.options import HttpFlags, ProcessFlags, cluster_key, flag
from baton.cli.serving.banner import facts_of_one, facts_of_several, first_request
from baton.cli.serving.keeper import Keeper
from baton.cli.serving.lineup import EngineFlags, ModelFlags, ServedModel, engine_workers, line_up, served_names
from baton.cli.serving.messages import ApiWorkerConfig, Standing, ToKeeper
from baton.engine.config import EngineConfig
from baton.request.errors import SetupError
from baton.wire import create_transport
from baton.workers import Supervisor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FleetFlags:
    strategy: Annotated[
        str, flag("Fleet", "least-conn, round-robin, cache-aware, disaggregated, balanced or FILE.py:NAME.")
    ] = "least-conn"
    health_timeout: Annotated[
        float, flag("Fleet", "Seconds of silence until an engine's requests move elsewhere.", min=1)
    ] = 11
    advertise_host: Annotated[str | None, flag("Fleet", "Where other hosts reach this one to send KV.")] = None
    trusted_network: Annotated[
        bool, flag("Fleet", "Authenticate other hosts, but do not encrypt.", "--trusted-network")
    ] = False
    ray: Annotated[str | None, flag("Processes", "Run the engines on the Ray cluster at this address.")] = None


def serve(
    *,
    model: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL", help="A hub name, NAME:Q4_K_M, a folder or a .gguf file.")
    ] = None,
    config: ConfigOption = None,
    served_name: Annotated[str | None, flag("Model", "The model's name in the API.", "--served-model-name")] = None,
    flags: ModelFlags,
    max_weight_bytes: Annotated[
        int | None, flag("Model", "For all loaded models together. Default: from the free memory.", min=1)
    ] = None,
    engine: EngineFlags,
    http: HttpFlags,
    processes: ProcessFlags,
    fleet: FleetFlags,
) -> None:
    """Serve language models behind the OpenAI and Anthropic APIs.

    \b
    Examples:
      baton serve HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8
      baton serve ./model.gguf --host 0.0.0.0 --api-key SECRET
      baton serve Qwen/Qwen3-0.6B --engines 2 --strategy disaggregated
      baton serve --config team.toml

    Every flag is also a variable: --kv-tokens is BATON_KV_TOKENS.
    Set BATON_CLUSTER_KEY to turn on the control routes and KV transfer between hosts.
    """
    http.start_logging()
    models = line_up(model or (), served_name, engine, flags, config)
    keys = KeySource(http.api_keys or (), config, served_names(models), more_may_come=bool(cluster_key()))
    if fleet.ray and processes.transport != "zmq":
        raise SetupError("--ray needs --transport zmq, because the other stays on one machine")
    if fleet.ray and (max_weight_bytes or not all(each.stays for each in models)):
        raise SetupError("with --ray every model stays loaded: leave out load, idle-timeout and max-weight-bytes")
    alone = len(models) == 1 and models[0].stays  # then the server is that model's, and ends if it cannot load
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(http.listen(sum(each.flags.engines for each in models) + processes.api_workers))
        supervisor = stack.enter_context(Supervisor(fleet.ray))
        supervisor.catch_signals()
        base = EngineConfig(
            model="",
            transport=processes.transport,
            cluster_key=cluster_key(),
            folder=str(supervisor.folder),
            advertise_host=fleet.advertise_host,
            trusted_network=fleet.trusted_network,
        )
        if base.cluster_key and not (base.advertise_host or fleet.ray):
            base = replace(base, advertise_host=_own_host(listener))
        workers = engine_workers(models, base, processes.step_timeout, on_ray=bool(fleet.ray), optional=not alone)
        address = f"ipc://{supervisor.folder / 'keeper'}"
        questions = stack.enter_context(create_transport(processes.transport).listen(address, ToKeeper))
        supervisor.companion = keeper = Keeper(questions, supervisor, models, workers, max_weight_bytes, keys)
        stack.callback(setattr, supervisor, "companion", None)
        if config.path:
            signal.signal(signal.SIGHUP, keeper.reload_soon)
        keeper.act()
        front = ApiWorkerConfig(
            keeper=address,
            entries=[] if alone and not models[0].aliases else [each.entry for each in models],
            transport=processes.transport,
            encrypt=not fleet.trusted_network,
            strategy=fleet.strategy,
            health_timeout=fleet.health_timeout,
            folder=str(supervisor.folder),
            engine_key=http.api_key,
            sampling_defaults=flags.sampling_defaults,
            model_defaults={each.name: each.flags.sampling_defaults for each in models},
            http=http.settings(keys.keys),
        )
        names = start_api_workers(supervisor, "baton.cli.serve_api:run", front, listener, processes.api_workers)

        def on_ready(_: object) -> None:
            facts, request = _describe(models, keeper.standing, supervisor, fleet.strategy, alone)
            announce(listener, http, facts, *request, keyed=bool(keys.keys))

        serve_until_signal(supervisor, names, listener, http, on_ready)


def _describe(
    models: Sequence[ServedModel], standing: Standing, supervisor: Supervisor, strategy: str, alone: bool
) -> tuple[dict[str, str], tuple[str, object]]:
    infos = {}
    for name, model in standing.models.items():
        if model.phase == "loaded":
            infos[name] = supervisor.info(next(iter(model.engines)))
        elif model.failure:
            log.error("%s could not be loaded: %s", name, model.failure)
    if alone:
        facts = facts_of_one(infos[models[0].name], models[0].flags.engines, strategy)
    else:
        facts = facts_of_several(models, standing.models, infos)
    return facts, first_request(list(infos.values()))


def _own_host(listener: socket.socket) -> str | None:
    """Other hosts can send KV to where they send HTTP, if that is one address."""
    host = ipaddress.ip_address(listener.getsockname()[0])
    if host.is_unspecified:
        log.warning("other hosts cannot send KV here until --advertise-host says where this one is")
    return None if host.is_unspecified or host.is_loopback else str(host)
