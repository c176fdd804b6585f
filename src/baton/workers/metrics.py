"""Lets the API workers of one command add up their metrics, through files in its private folder."""

import contextlib
import secrets
import time
from pathlib import Path

VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


def share_metrics(folder: Path) -> None:
    """Call it before any metric is made. If the files are removed, the counts start again in new ones."""
    from prometheus_client import values

    name, look_at = "", 0.0

    def identity() -> str:
        nonlocal name, look_at
        if (now := time.monotonic()) >= look_at:
            look_at = now + 1
            with contextlib.suppress(OSError):  # the folder is not back yet
                if not (name and (folder / name).exists()):
                    (folder / (fresh := secrets.token_hex(8))).touch()
                    name = fresh
        return name

    values.ValueClass = values.MultiProcessValue(identity)  # type: ignore[no-untyped-call]
