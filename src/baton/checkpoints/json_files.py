"""Typed reading of a model's JSON, with errors that name the file and the field."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from baton.request.errors import SetupError

T = TypeVar("T")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise SetupError(f"{path.parent} has no {path.name}") from None
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    return parse(read_json_value(path), dict[str, Any], str(path))


def read_json_value(path: Path) -> Any:
    try:
        value = json.loads(read_text(path))  # not msgspec: Python writes Infinity into some configs
        json.dumps(value, ensure_ascii=False).encode()  # fails on half of a surrogate pair, as all later code would
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None
    return value


def parse(value: object, schema: type[T], source: str) -> T:
    try:
        return msgspec.convert(value, schema, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{source}: {error}") from None
