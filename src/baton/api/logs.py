"""One line a request. Its record also carries the `fields`, for the JSON log format."""

import json
import logging
import re
from collections.abc import Mapping

from baton.api.endpoint import Call

_PLAIN = re.compile(r"[\w./:@+,-]+", re.ASCII)

log = logging.getLogger("baton.requests")


def log_request(level: int, fields: Mapping[str, object]) -> None:
    if log.isEnabledFor(level):
        line = " ".join(f"{name}={_quote(str(value))}" for name, value in fields.items())
        log.log(level, "%s", line, extra={"fields": fields})


def spent_fields(call: Call) -> dict[str, object]:
    fields: dict[str, object] = {"key": call.client} if call.client else {}
    if spent := call.spent:
        fields |= {
            "model": spent.model,
            "prompt_tokens": spent.prompt_tokens,
            "cached_tokens": spent.cached_tokens,
            "tokens": spent.tokens,
            "queue_ms": round(1000 * spent.queue_seconds, 1),
            "prompt_ms": round(1000 * spent.prompt_seconds, 1),
            "reply_ms": round(1000 * spent.reply_seconds, 1),
        }
    return fields


def _quote(value: str) -> str:
    """A client chooses the path, so it must not be able to start a line or move a terminal's cursor."""
    return value if _PLAIN.fullmatch(value) else json.dumps(value)
