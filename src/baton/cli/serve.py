"""`baton serve`: this process starts engines and API workers, and watches them."""

import ipaddress
import logging
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Literal

import typer

from baton.cli.front import announce, serve_until_signal, start_api_workers
from baton.cli.options import HttpFlags, ProcessFlags, cluster_key, flag, spread
from baton.engine.config import EngineConfig
from baton.request.commands import EngineInfo, Role
from baton.request.errors import SetupError
from baton.workers import Supervisor, Worker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineFlags:
    """Named as in `EngineConfig`."""

    quantize: Annotated[Literal["none", "int8", "int4"], flag("Model", "none keeps the weights as stored.")] = "none"
    served_name: Annotated[str | None, flag("Model", "The model's name in the API.", "--served-model-name")] = None
    context: Annotated[int | None, flag("Model", "Most tokens in a request. Default: the model's.", min=1)] = None
    backend: Annotated[Literal["auto", "cpu", "torch"], flag("Engine", "auto is torch on a GPU, else cpu.")] = "auto"
    device: Annotated[str | None, flag("Engine", "Such as cpu or cuda:1. Engines take turns at a list: a,b.")] = None
    threads: Annotated[int | None, flag("Engine", "For each engine. Default: its share of the cores.", min=1)] = None
    kv_tokens: Annotated[
        int | None, flag("Engine", "Size of each engine's KV cache. Default: from the free memory.", min=1)
    ] = None
    step_tokens: Annotated[
        int | None, flag("Engine", "Prompt tokens in a step, besides one for each running request.", min=1)
    ] = None
    max_running: Annotated[int, flag("Engine", "Requests that an engine runs at once.", min=1)] = 256
    max_waiting: Annotated[int, flag("Engine", "Requests that may wait in an engine; more get a 429.", min=0)] = 1024
    role: Annotated[Role, flag("Fleet", "What a router should use this server for.")] = "both"
    advertise_host: Annotated[str | None, flag("Fleet", "Where other hosts reach this one to send KV.")] = None
    lease_seconds: Annotated[float, flag("Fleet", "Seconds until an unused KV reservation expires.", min=0.001)] = 30
    trusted_network: Annotated[
        bool, flag("Fleet", "Authenticate other hosts, but do not encrypt.", "--trusted-network")
    ] = False


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name, a folder or a .gguf file.")],
    engine: EngineFlags,
    http: HttpFlags,
    processes: ProcessFlags,
    sampling_defaults: Annotated[
        str | None, flag("Model", """JSON for settings that a request leaves out: '{"top_p": 0.9}'.""")
    ] = None,
    engines: Annotated[int, flag("Processes", "Copies of the model, spread over the cores or GPUs.", min=1)] = 1,
    ray: Annotated[str | None, flag("Processes", "Run the engines on the Ray cluster at this address.")] = None,
    strategy: Annotated[
        str, flag("Fleet", "least-conn, round-robin, cache-aware, disaggregated, balanced or FILE.py:NAME.")
    ] = "least-conn",
    health_timeout: Annotated[
        float, flag("Fleet", "Seconds of silence until an engine's requests move elsewhere.", min=1)
    ] = 11,
) -> None:
    """Serve a language model behind the OpenAI API.

    \b
    Examples:
      baton serve HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8
      baton serve ./model.gguf --host 0.0.0.0 --api-key SECRET
      baton serve Qwen/Qwen3-0.6B --engines 2 --strategy disaggregated

    Every flag is also a variable: --kv-tokens is BATON_KV_TOKENS.
    Set BATON_CLUSTER_KEY to turn on the control routes and KV transfer between hosts.
    """
    http.start_logging()
    if ray and processes.transport != "zmq":
        raise SetupError("--ray needs --transport zmq, because the other stays on one machine")
    with http.listen() as listener, Supervisor(ray) as supervisor:
        supervisor.catch_signals()
        config = EngineConfig(
            model=model,
            transport=processes.transport,
            cluster_key=cluster_key(),
            folder=str(supervisor.folder),
            **asdict(engine),
        )
        if config.cluster_key and not (config.advertise_host or ray):
            config = replace(config, advertise_host=_own_host(listener))
        devices = _devices(engine, engines, on_ray=bool(ray))
        workers = [
            Worker(
                f"engine-{index}",
                "baton.cli.serve_engine:run",
                replace(
                    config, name=f"engine-{index}", device=device, memory_shares=1 if ray else devices.count(device)
                ),
                stall_timeout=processes.step_timeout,
                on_ray=True,
                cpus=engine.threads or 1,
                gpus=int(device == "cuda"),
            )
            for index, device in enumerate(devices)
        ]
        front = {
            "engines": supervisor.start(workers),
            "transport": processes.transport,
            "encrypt": not engine.trusted_network,
            "strategy": strategy,
            "health_timeout": health_timeout,
            "shared_folder": str(supervisor.folder) if processes.api_workers > 1 else None,
            "sampling_defaults": sampling_defaults,
            "http": http.settings(),
        }
        names = start_api_workers(supervisor, "baton.cli.serve_api:run", front, listener, processes.api_workers)

        def on_ready(infos: dict[str, EngineInfo]) -> None:
            info = infos["engine-0"]
            announce(listener, http, _facts(info, engine, engines, strategy), *_first_request(info))

        serve_until_signal(supervisor, names, listener, http, on_ready)


def _own_host(listener: socket.socket) -> str | None:
    """Other hosts can send KV to where they send HTTP, if that is one address."""
    host = ipaddress.ip_address(listener.getsockname()[0])
    if host.is_unspecified:
        log.warning("other hosts cannot send KV here until --advertise-host says where this one is")
    return None if host.is_unspecified or host.is_loopback else str(host)


def _devices(flags: EngineFlags, engines: int, on_ray: bool) -> Sequence[str | None]:
    if on_ray:
        if flags.device not in (None, "cpu", "cuda"):
            raise SetupError("with --ray, --device is cpu or cuda: Ray chooses each engine's GPU")
        return [flags.device or "cpu"] * engines
    if engines == 1 and "," not in (flags.device or ""):
        return [flags.device]  # the engine looks for a GPU itself, so that this process need not import torch
    return spread(flags.device or ("cpu" if flags.backend == "cpu" else None), engines)


def _facts(info: EngineInfo, flags: EngineFlags, engines: int, strategy: str) -> dict[str, str]:
    each = " each" if engines > 1 else ""
    return {
        "model": f"{info.model} ({'as stored' if flags.quantize == 'none' else flags.quantize})",
        "engine": info.backend if engines == 1 else f"{engines} x ({info.backend}), {strategy}",
        "KV cache": f"{info.kv_tokens:,} tokens{each}",
        "context": f"{info.context:,} tokens",
    }


def _first_request(info: EngineInfo) -> tuple[str, object]:
    limits = {"model": info.model, "max_tokens": min(64, info.context // 2)}
    if "chat_template.jinja" in info.files:
        return "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], **limits}
    return "/v1/completions", {"prompt": "Once upon a time", **limits}
