"""One log format for every process of a command. Children learn it from the environment."""

import json
import logging
import os
from datetime import UTC, datetime


class _JsonFormatter(logging.Formatter):
    """One object a line. A record logged with `extra={"fields": {...}}` has those keys in place of its message."""

    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": moment, "level": record.levelname.lower(), "process": self._process, "logger": record.name}
        line |= getattr(record, "fields", None) or {"message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def json_logs() -> bool:
    return os.environ.get("BATON_LOG_FORMAT") == "json"


def configure_logging(process: str) -> None:
    """Baton's own records from BATON_LOG_LEVEL up, and other libraries' warnings, to standard error."""
    handler = logging.StreamHandler()
    text = logging.Formatter(f"%(asctime)s %(levelname)s {process}: %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter(process) if json_logs() else text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    level = os.environ.get("BATON_LOG_LEVEL", "").upper()  # --log-level refuses an unknown one, later
    logging.getLogger("baton").setLevel(logging.getLevelNamesMapping().get(level, logging.INFO))
