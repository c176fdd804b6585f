"""Read prompts from JSON Lines or a JSON array, or from Python values of the same shapes."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from baton.request.errors import InvalidRequest, SetupError
from baton.rollouts.filling.settings import LINE_KEYS

log = logging.getLogger(__name__)

_SHAPES = 'a string, {"prompt": text or token ids} or {"messages": [...]}'
_GAP = re.compile(r"[\s\ufeff]*")  # joined files have a BOM in the middle


class PromptLine(NamedTuple):
    where: str  # for errors, such as "prompts.jsonl, line 3"
    prompt: str | list[int] | None
    messages: list[dict[str, Any]] | None
    settings: dict[str, Any]  # its own tools, guide and sampling settings
    extra: dict[str, Any]  # the other keys, such as the right answer


def read_prompts(source: str | os.PathLike[str] | Iterable[Any]) -> list[PromptLine]:
    """All are checked before any is used, so that a bad line does not surface hours into a run."""
    if isinstance(source, str | os.PathLike):
        values = _read_file(source)
    else:
        values = [(f"prompts[{index}]", value) for index, value in enumerate(source)]
    lines = [_entry(value, where) for where, value in values]
    for key, where in {key: line.where for line in reversed(lines) for key in line.extra}.items():
        if key == "n":
            log.warning("%s: `n` goes to `extra`, since all the groups of a run have one size", where)
        elif (meant := str(key).strip().lower()) in LINE_KEYS:
            log.warning("%s: %r goes to `extra`; the setting is spelled %r", where, key, meant)
    return lines


def _read_file(path: str | os.PathLike[str]) -> list[tuple[str, Any]]:
    try:
        data = Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"{path}, line {number}: not {error.encoding} text; save the file as UTF-8") from None
    values = list(_values(re.sub("\r\n?", "\n", text), path))
    if len(values) == 1 and isinstance(array := values[0][1], list) and not (_is_ids(array) or _is_chat(array)):
        values = [(f"{path}, entry {number}", value) for number, value in enumerate(array, 1)]
    if not values:
        raise InvalidRequest(f"{path} has no prompts")
    return values


def _values(text: str, path: str | os.PathLike[str]) -> Iterator[tuple[str, Any]]:
    """JSON values one after another, each on a line or spread over several."""
    decoder, number, begin, end = json.JSONDecoder(), 1, 0, 0  # unlike msgspec it reads NaN, which pandas writes
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        number, begin = number + text.count("\n", begin, gap.end()), gap.end()
        where = f"{path}, line {number}"
        try:
            value, end = decoder.raw_decode(text, begin)
            msgspec.json.encode(value)  # refuses half of a surrogate pair
        except json.JSONDecodeError as error:
            place = f"column {error.colno}" if error.lineno == number else f"line {error.lineno}, column {error.colno}"
            raise InvalidRequest(f"{where}: {error.msg} ({place}); expected JSON Lines or one JSON array") from None
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{where}: {error}") from None
        yield where, value


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)


def _is_chat(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(
        isinstance(entry, dict) and "role" in entry and not {"prompt", "messages"} & set(entry) for entry in value
    )


def _entry(value: Any, where: str) -> PromptLine:
    extra = dict(value) if isinstance(value, dict) else {"prompt": value}
    given = [item for item in (extra.pop("prompt", None), extra.pop("messages", None)) if item is not None]
    if len(given) != 1:
        found = "both `prompt` and `messages`" if given else f"the keys {list(extra)}" if extra else "no prompt"
        raise InvalidRequest(f"{where}: expected {_SHAPES}, but found {found}")
    prompt = given[0].tolist() if hasattr(given[0], "tolist") else given[0]
    if prompt in ("", []):
        raise InvalidRequest(f"{where}: the prompt is empty")
    own = {key: extra.pop(key) for key in list(extra) if key in LINE_KEYS}
    settings = {key: value for key, value in own.items() if value is not None and value == value}  # pandas' null is NaN
    if _is_chat(prompt):
        return PromptLine(where, None, prompt, settings, extra)
    is_text = isinstance(prompt, str) or _is_ids(prompt)
    if not is_text or (isinstance(value, dict) and value.get("messages") is not None):
        raise InvalidRequest(f"{where}: expected {_SHAPES} with a role in each, but found {str(prompt)[:60]}")
    return PromptLine(where, prompt, None, settings, extra)
