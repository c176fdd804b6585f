"""The table of subcommands, and what they all get: a variable for each flag, and groups of shared flags."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

import baton
from baton.cli.config_file import ConfigFile, read_config

# Each is `baton.cli.NAME`, which holds a function NAME, or a Typer `app` of further subcommands.
COMMANDS = ("serve", "route", "chat", "batch", "models", "bench", "run", "rollouts")
# Typer splits a list's variable at every space, but a key or a path may have spaces in it.
_ONE_A_LINE = {"api_keys": "BATON_API_KEY", "model": "BATON_MODEL", "lora": "BATON_LORA"}


def build(arguments: Sequence[str]) -> Callable[..., Any]:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in [name for name in arguments[:1] if name in COMMANDS] or COMMANDS:
        module = import_module(f"baton.cli.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(_with_flag_groups(getattr(module, name)))
    group = typer.main.get_command(app)
    _name_variables(group)
    return group


def _print_version(asked: bool) -> None:
    if asked:
        print(f"baton {baton.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve open language models. Every flag is also a variable: --kv-tokens is BATON_KV_TOKENS."""


def _name_variables(group: Any) -> None:
    for command in group.commands.values():
        if hasattr(command, "commands"):
            _name_variables(command)
        for parameter in command.params:
            flag = next((name for name in parameter.opts if name.startswith("--")), parameter.name)
            parameter.envvar = parameter.envvar or f"BATON_{flag.lstrip('-').replace('-', '_').upper()}"
            parameter.show_envvar = False  # the rule is shorter than the list


def _flags_of(function: Callable[..., None]) -> list[inspect.Parameter]:
    def fields(parameter: inspect.Parameter) -> Iterable[inspect.Parameter]:
        group: Any = parameter.annotation
        return (
            inspect.signature(group).parameters.values()
            if dataclasses.is_dataclass(parameter.annotation)
            else [parameter]
        )

    parameters = inspect.signature(function).parameters.values()
    return [flag.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters for flag in fields(each)]


def _read_config(path: str, own: Sequence[inspect.Parameter], given: Sequence[str]) -> ConfigFile:
    """Any command may be given the file of a `baton serve`, and passes over the flags that it lacks."""
    flags = {flag.name: flag for flag in (*_flags_of(import_module("baton.cli.serve").serve), *own)}
    del flags["config"]
    return read_config(Path(path), list(flags.values()), given)


def _with_flag_groups(function: Callable[..., None]) -> Callable[..., None]:
    """A parameter whose type is a dataclass stands for that class's fields, each of them a flag.

    A parameter named `config` gets the `ConfigFile`, whose values stand in for the flags that were not given.
    """
    parameters = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }

    flat = _flags_of(function)

    @functools.wraps(function)
    def command(invocation: typer.Context, **values: Any) -> None:
        sources = {name: getattr(invocation.get_parameter_source(name), "name", "") for name in values}
        for name, variable in _ONE_A_LINE.items():
            if sources.get(name) == "ENVIRONMENT" and not isinstance(values[name], str):
                values[name] = [line for line in os.environ[variable].splitlines() if line.strip()]
        if "config" in values:
            given = [name for name, source in sources.items() if source in ("COMMANDLINE", "ENVIRONMENT")]
            config = _read_config(values["config"], flat, given) if values["config"] else ConfigFile()
            values |= {name: value for name, value in config.flags.items() if name in values} | {"config": config}
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        function(**values)

    every = [inspect.Parameter("invocation", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context), *flat]
    command.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
    command.__annotations__ = {flag.name: flag.annotation for flag in every}
    return command
