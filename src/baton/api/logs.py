"""One line a request, as text or as JSON."""

import json
import logging
import re
from collections.abc import Mapping
from datetime import UTC, datetime

_PLAIN = re.compile(r"[\w./:@+,-]+", re.ASCII)

log = logging.getLogger("baton.requests")


def log_request(level: int, fields: Mapping[str, object]) -> None:
    if log.isEnabledFor(level):
        line = " ".join(f"{name}={_quote(str(value))}" for name, value in fields.items())
        log.log(level, "%s", line, extra={"fields": fields})


def _quote(value: str) -> str:
    """A client chooses the path, so it must not be able to start a line or move a terminal's cursor."""
    return value if _PLAIN.fullmatch(value) else json.dumps(value)


class JsonFormatter(logging.Formatter):
    """Any record as one JSON object on one line. A request's fields are keys of their own."""

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": moment, "level": record.levelname.lower(), "logger": record.name}
        entry |= getattr(record, "fields", None) or {"message": record.getMessage()}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)
