"""Shows how far a long job is: as a bar on a terminal, and anywhere else as a line in the log now and then."""

import logging
import sys
import threading
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

_QUIET_SECONDS = 1  # a job that ends sooner shows nothing
_LOG_SECONDS = 5


class Progress(tqdm):  # type: ignore[type-arg]
    """Counts bytes. It is a tqdm because the hub's library reports to one."""

    monitor_interval = 0

    def __init__(self, *, desc: str, total: int | None, initial: int = 0, **_: Any) -> None:
        self._drawn = bool(sys.stderr and sys.stderr.isatty())
        super().__init__(
            desc=desc,
            total=total,
            initial=initial,
            unit="B",
            unit_scale=True,
            leave=False,
            miniters=1,
            delay=_QUIET_SECONDS if self._drawn else _LOG_SECONDS,
            mininterval=0.1 if self._drawn else _LOG_SECONDS,
            bar_format=None if self._drawn else "{desc}: {n_fmt}B of {total_fmt}B, {remaining} to go",
        )

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if self._drawn:
            return super().display(msg, pos)
        if msg is None:
            log.info("%s", str(self))
        return False


Progress.set_lock(threading.RLock())  # the default also makes a semaphore, which some containers cannot


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.{int(size < 1e7)}f} MB"
