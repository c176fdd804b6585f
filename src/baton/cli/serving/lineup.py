"""The models that `baton serve` was told to serve: each one's names, settings and engines."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal

import typer

from baton.api.catalog import CatalogEntry
from baton.cli.config_file import ConfigFile
from baton.cli.options import flag, spread
from baton.engine.config import EngineConfig
from baton.request.commands import Role
from baton.request.errors import SetupError
from baton.workers import Worker

_IDLE_SECONDS = 600.0


@dataclass(frozen=True)
class EngineFlags:
    """Named as in `EngineConfig`. A model's table may set each."""

    quantize: Annotated[Literal["none", "int8", "int4"], flag("Model", "none keeps the weights as stored.")] = "none"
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
    speculate: Annotated[
        Literal["auto", "off"], flag("Engine", "Guess tokens ahead where that is faster. It changes no answer.")
    ] = "auto"
    kv_disk: Annotated[
        str | None, flag("Engine", "Keep cached prefixes in this folder, over restarts.", metavar="DIR")
    ] = None
    kv_disk_bytes: Annotated[int, flag("Engine", "The most that --kv-disk holds.", min=1)] = EngineConfig.kv_disk_bytes
    role: Annotated[Role, flag("Fleet", "What a router should use this server for.")] = "both"
    lease_seconds: Annotated[float, flag("Fleet", "Seconds until an unused KV reservation expires.", min=0.001)] = 30


@dataclass(frozen=True)
class ModelFlags:
    """The rest of what a model's table may set."""

    sampling_defaults: Annotated[
        str | None, flag("Model", """JSON for settings that a request leaves out: '{"top_p": 0.9}'.""")
    ] = None
    lora: Annotated[
        list[str] | None, flag("Model", "Serve a PEFT adapter as the model NAME. Repeatable.", metavar="NAME=PATH")
    ] = None
    load: Annotated[
        Literal["at-start", "on-demand"], flag("Model", "on-demand waits for the model's first request.")
    ] = "at-start"
    idle_timeout: Annotated[
        float | None,
        flag("Model", "Seconds unused until it is unloaded; 0 is only for memory. Default: 600 if on demand.", min=0),
    ] = None
    engines: Annotated[int, flag("Processes", "Copies of the model, spread over the cores or GPUs.", min=1)] = 1


@dataclass(frozen=True)
class _OnlyInTables:
    model: Annotated[str | None, typer.Option()] = None
    aliases: Annotated[list[str] | None, typer.Option()] = None


@dataclass(frozen=True)
class ServedModel:
    name: str
    source: str  # a hub name, a folder or a file
    engine: EngineFlags
    flags: ModelFlags
    aliases: Sequence[str] = ()
    adapters: Mapping[str, str] = field(default_factory=dict)  # each one's folder or hub name

    @property
    def stays(self) -> bool:
        """Whether it is never unloaded."""
        return self.flags.load == "at-start" and self.flags.idle_timeout is None

    @property
    def idle_seconds(self) -> float:
        timeout = _IDLE_SECONDS if self.flags.idle_timeout is None else self.flags.idle_timeout
        return timeout if timeout and not self.stays else float("inf")

    @property
    def entry(self) -> CatalogEntry:
        return CatalogEntry(self.name, tuple(self.aliases), tuple(self.adapters), self.stays)


def line_up(
    sources: Sequence[str], served_name: str | None, engine: EngineFlags, flags: ModelFlags, config: ConfigFile
) -> list[ServedModel]:
    """Those of the command line come first. What a model's table leaves out is as the command has it."""
    if served_name and len(sources) != 1:
        raise SetupError("--served-model-name is for one MODEL; name several with [models.NAME] tables in --config")
    if flags.lora and len(sources) + len(config.models) > 1:
        raise SetupError("--lora is for one model; with several, set `lora` in the model's table in --config")
    shared = _adapters(flags.lora, config if "lora" in config.flags else None)
    models = []
    for given in sources:
        source = config.beside(given, if_there=True) if "model" in config.flags else given
        models.append(ServedModel(served_name or given, source, engine, flags, adapters=shared))
    models += [_from_table(name, table, engine, flags, shared, config) for name, table in config.models.items()]
    if config.path and not models:
        raise SetupError(f"{config.path} names no model; add a [models.NAME] table, or give MODEL on the command line")
    if not models:
        raise SetupError("name a model to serve, such as `baton serve HuggingFaceTB/SmolLM2-135M-Instruct`")
    seen = set()
    for name, _ in _names(models):
        if name in seen or not name.strip():
            raise SetupError(f"each model, alias and adapter needs a name of its own, and `{name}` is not one")
        seen.add(name)
    return models


def served_names(models: Sequence[ServedModel]) -> dict[str, str]:
    """For each name that a request may use, the one that is served."""
    return dict(_names(models))


def engine_workers(
    models: Sequence[ServedModel], base: EngineConfig, step_timeout: float, on_ray: bool, optional: bool
) -> dict[str, list[Worker]]:
    """By model. Engines are numbered, and take turns at the devices, across all models."""
    workers: dict[str, list[Worker]] = {}
    total = sum(model.flags.engines for model in models)
    for model in models:
        first = sum(map(len, workers.values()))
        own = replace(
            base, model=model.source, served_name=model.name, adapters=dict(model.adapters), **asdict(model.engine)
        )
        workers[model.name] = [
            Worker(
                f"engine-{number}",
                "baton.cli.serve_engine:run",
                replace(own, name=f"engine-{number}", device=device),
                optional=optional,
                memory_advice="try --quantize int4, a lower --kv-tokens or fewer --engines",
                stall_timeout=step_timeout,
                on_ray=True,
                cpus=model.engine.threads or 1,
                gpus=int(device == "cuda"),
            )
            for number, device in enumerate(_devices(model.engine, total, on_ray))
            if first <= number < first + model.flags.engines
        ]
    return workers


def _names(models: Sequence[ServedModel]) -> Iterator[tuple[str, str]]:
    for model in models:
        yield from ((name, model.name) for name in (model.name, *model.aliases))
        yield from ((name, name) for name in model.entry.adapters)


def _from_table(
    name: str, table: Any, engine: EngineFlags, flags: ModelFlags, shared: Mapping[str, str], config: ConfigFile
) -> ServedModel:
    def parameters(group: Callable[..., Any]) -> list[inspect.Parameter]:
        return list(inspect.signature(group).parameters.values())

    def of(group: Callable[..., Any]) -> dict[str, Any]:
        return {parameter.name: values[parameter.name] for parameter in parameters(group) if parameter.name in values}

    known = [*parameters(_OnlyInTables), *parameters(EngineFlags), *parameters(ModelFlags)]
    values = config.read_table({"model": table} if isinstance(table, str) else table, known, f"models.{name}")
    own = _OnlyInTables(**of(_OnlyInTables))
    source = config.beside(name if own.model is None else own.model, if_there=True)
    engine, flags = replace(engine, **of(EngineFlags)), replace(flags, **of(ModelFlags))
    adapters = _adapters(flags.lora, config) if "lora" in values else shared
    return ServedModel(name, source, engine, flags, own.aliases or (), adapters)


def _adapters(pairs: Sequence[str] | None, config: ConfigFile | None) -> dict[str, str]:
    """`config` is the file that they come from, if they do."""
    adapters = {}
    for name, _, path in (map(str.strip, pair.partition("=")) for pair in pairs or ()):
        if not (name and path) or name in adapters:
            raise SetupError(f"--lora takes NAME=PATH, with a NAME of its own for each, and not {name}={path}")
        adapters[name] = config.beside(path, if_there=True) if config else path
    return adapters


def _devices(flags: EngineFlags, engines: int, on_ray: bool) -> Sequence[str | None]:
    if on_ray:
        if flags.device not in (None, "cpu", "cuda"):
            raise SetupError("with --ray, --device is cpu or cuda: Ray chooses each engine's GPU")
        return [flags.device or "cpu"] * engines
    if engines == 1 and "," not in (flags.device or ""):
        return [flags.device]  # the engine looks for a GPU itself, so that this process need not import torch
    return spread(flags.device or ("cpu" if flags.backend == "cpu" else None), engines)
