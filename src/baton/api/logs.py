"""One line a request. Its record also carries the `fields`, for the JSON log format."""

import json
import logging
import re
from collections.abc import Mapping

_PLAIN = re.compile(r"[\w./:@+,-]+", re.ASCII)

log = logging.getLogger("baton.requests")


def log_request(level: int, fields: Mapping[str, object]) -> None:
    if log.isEnabledFor(level):
        line = " ".join(f"{name}={_quote(str(value))}" for name, value in fields.items())
        log.log(level, "%s", line, extra={"fields": fields})


def _quote(value: str) -> str:
    """A client chooses the path, so it must not be able to start a line or move a terminal's cursor."""
    return value if _PLAIN.fullmatch(value) else json.dumps(value)
