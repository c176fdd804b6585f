"""Reads --config: a TOML file with a command's flags at the top, then tables of models and of keys."""

import difflib
import inspect
import json
import tomllib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
import typer
from typer.models import ParameterInfo

from baton.request.errors import SetupError

VERSION = 1

_MAX_BYTES = 4 << 20
_SECTIONS = ("models", "keys")


@dataclass(frozen=True)
class ConfigFile:
    """Without a `path` it is empty. The tables of `models` and `keys` are unchecked until `read_table` gets them."""

    path: Path | None = None
    flags: dict[str, Any] = field(default_factory=dict)  # by parameter name, without those that were `given`
    models: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)
    parameters: Collection[inspect.Parameter] = ()  # the command's
    given: Collection[str] = ()  # as a flag or a variable, which comes before the file

    def read_again(self) -> "ConfigFile":
        assert self.path
        return read_config(self.path, self.parameters, self.given)

    def error(self, where: str, problem: str) -> SetupError:
        return SetupError(f"{self.path}: {where}: {problem}")

    def read_table(self, table: Any, parameters: Iterable[inspect.Parameter], where: str = "") -> dict[str, Any]:
        """Checked values by parameter name. A table spells names as flags do; case and `_` for `-` do not matter."""
        if not isinstance(table, dict):
            raise self.error(where, f"it must be a table, which begins with the line [{where}]")
        known, values = {_flag_name(parameter): parameter for parameter in parameters}, {}
        for spelt, value in table.items():
            name, place = _usual(spelt), f"{where}.{spelt}".lstrip(".")
            if name not in known:
                raise self.error(place, _unknown(name, value, [*known, *(() if where else _SECTIONS)], where))
            if known[name].name in values:
                raise self.error(place, f"`{name}` is set twice")
            try:
                values[known[name].name] = _convert(self._as_flag(name, value), known[name])
            except (msgspec.ValidationError, ValueError) as error:
                raise self.error(place, str(error)) from None
        return values

    def beside(self, path: str, if_there: bool = False) -> str:
        """A relative path starts at the file's folder. With `if_there`, a name that is no such path is the hub's."""
        assert self.path
        try:
            joined = self.path.absolute().parent / Path(path).expanduser()
            return path if if_there and not (path and joined.exists()) else str(joined)
        except (OSError, RuntimeError):  # it is too long, or in the home of nobody: whoever opens it says so
            return path

    def _as_flag(self, name: str, value: Any) -> Any:
        """Two flags hold a small language of their own, for which TOML has tables, and two hold a path."""
        if name == "sampling-defaults" and isinstance(value, dict):
            return json.dumps({key.lower().replace("-", "_"): item for key, item in value.items()}, default=str)
        if name == "lora" and isinstance(value, dict):
            return [f"{adapter}={path}" for adapter, path in msgspec.convert(value, dict[str, str]).items()]
        if isinstance(value, str) and ((name == "kv-disk" and value) or (name == "strategy" and ".py:" in value)):
            return self.beside(value)
        return value


ConfigOption = Annotated[
    Any,  # a `ConfigFile` by the time that the command runs
    typer.Option(parser=str, metavar="FILE.toml", help="Holds flags, models and keys. SIGHUP reads its keys again."),
]


def read_config(path: Path, parameters: Collection[inspect.Parameter], given: Collection[str]) -> ConfigFile:
    empty = ConfigFile(path, parameters=parameters, given=given)
    document = _parse(path)
    own: dict[str, Any] = {}
    for name in [name for name in document if name.lower() in ("version", *_SECTIONS)]:
        if name.lower() in own:
            raise empty.error(name, f"`{name.lower()}` is spelt in two ways")
        own[name.lower()] = document.pop(name)
    if (version := own.get("version", VERSION)) not in (VERSION, str(VERSION)):
        raise empty.error("version", f"this Baton reads version {VERSION}, not {version!r}")
    for section in _SECTIONS:
        if not isinstance(own.setdefault(section, {}), dict):
            raise empty.error(section, f"each needs a table of its own, which begins with the line [{section}.NAME]")
    flags = {name: value for name, value in empty.read_table(document, parameters).items() if name not in given}
    return ConfigFile(path, flags, own["models"], own["keys"], parameters, given)


def nearest(name: str, known: Collection[str]) -> str:
    """The end of a message about a name that is not known."""
    if close := difflib.get_close_matches(name, known, n=1, cutoff=0.5):
        return f"did you mean `{close[0]}`?"
    return f"there {'is' if len(known) == 1 else 'are'} {', '.join(f'`{other}`' for other in known) or 'none'}"


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise SetupError(f"{path} is larger than the limit of {_MAX_BYTES} bytes for a config file")
        return tomllib.loads(raw.decode("utf-8-sig"))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path} is not UTF-8 at line {line}; save it as UTF-8, which TOML requires") from None
    except (ValueError, RecursionError) as error:  # these quote no value, so no key is shown
        raise SetupError(f"{path} is not valid TOML: {error}") from None


def _usual(name: str) -> str:
    return name.lower().replace("_", "-").lstrip("-")


def _info(parameter: inspect.Parameter) -> ParameterInfo:
    info: ParameterInfo = get_args(parameter.annotation)[1]
    return info


def _flag_name(parameter: inspect.Parameter) -> str:
    info = _info(parameter)  # inside `Annotated`, an option's first name lands in `default`
    names = [name for name in (info.default, *(info.param_decls or ())) if isinstance(name, str)]
    return _usual(next((name for name in names if name.startswith("--")), parameter.name))


def _unknown(name: str, value: Any, known: Collection[str], where: str) -> str:
    if where and isinstance(value, dict) and not difflib.get_close_matches(name, known, cutoff=0.8):
        section, _, table = where.partition(".")
        return f'there is no such setting; if the dot is part of a name, write [{section}."{table}.{name}"]'
    return f"there is no such setting {'in this table' if where else 'at the top'}; {nearest(name, known)}"


def _convert(value: Any, parameter: inspect.Parameter) -> Any:
    kind, info = get_args(parameter.annotation)[0], _info(parameter)
    if get_origin(kind) is Literal:
        if not isinstance(value, str) or _usual(value) not in get_args(kind):
            raise ValueError(f"it cannot be {value!r}; {nearest(str(value), get_args(kind))}")
        return _usual(value)
    if isinstance(value, str) and list[str] in (kind, *get_args(kind)):
        value = [value]
    value = msgspec.convert(value, kind, strict=False)
    if info.min is not None and not (value is not None and value >= info.min):
        raise ValueError(f"it must be at least {info.min:g}, not {value}")
    if info.max is not None and value > info.max:
        raise ValueError(f"it must be at most {info.max:g}, not {value}")
    return value
