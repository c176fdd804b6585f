"""Read prompts from JSON Lines, or from Python values of the same shapes."""

import io
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from baton.request.errors import InvalidRequest, SetupError

_SHAPES = 'a string, {"prompt": text or token ids} or {"messages": [...]}'


class PromptLine(NamedTuple):
    where: str  # for errors, such as "prompts.jsonl, line 3"
    prompt: str | list[int] | None
    messages: list[dict[str, Any]] | None
    extra: dict[str, Any]  # the other keys, such as the right answer


def read_prompts(source: str | os.PathLike[str] | Iterable[Any]) -> list[PromptLine]:
    """All are checked before any is used, so that a bad line does not surface hours into a run."""
    if not isinstance(source, str | os.PathLike):
        return [_entry(value, f"prompts[{index}]") for index, value in enumerate(source)]
    try:
        data = Path(source).read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {source}: {error.strerror}") from None
    entries = []
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"{source}, line {number}: not {error.encoding} text; save the file as UTF-8") from None
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        where = f"{source}, line {number}"
        if content := line.lstrip("\ufeff").strip():  # joined files have a BOM in the middle
            entries.append(_entry(_parse(content, where), where))
    if not entries:
        raise InvalidRequest(f"{source} has no prompts")
    return entries


def _parse(line: str, where: str) -> Any:
    try:
        value = json.loads(line)  # unlike msgspec it reads NaN, which Python and pandas write
        msgspec.json.encode(value)  # refuses half of a surrogate pair
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"{where}: {error.msg} (column {error.colno}); a line must be one JSON value") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{where}: {error}") from None
    return value


def _entry(value: Any, where: str) -> PromptLine:
    extra = dict(value) if isinstance(value, dict) else {"prompt": value}
    given = [item for item in (extra.pop("prompt", None), extra.pop("messages", None)) if item is not None]
    if len(given) != 1:
        found = "both `prompt` and `messages`" if given else f"the keys {list(extra)}" if extra else "no prompt"
        raise InvalidRequest(f"{where}: expected {_SHAPES}, but found {found}")
    prompt = given[0].tolist() if hasattr(given[0], "tolist") else given[0]
    if prompt in ("", []):
        raise InvalidRequest(f"{where}: the prompt is empty")
    if isinstance(prompt, list) and all(isinstance(message, dict) and "role" in message for message in prompt):
        return PromptLine(where, None, prompt, extra)
    is_text = isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))
    if not is_text or (isinstance(value, dict) and value.get("messages") is not None):
        raise InvalidRequest(f"{where}: expected {_SHAPES} with a role in each, but found {str(prompt)[:60]}")
    return PromptLine(where, prompt, None, extra)
