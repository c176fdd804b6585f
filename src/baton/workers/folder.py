"""A command's private folder, for its sockets and whatever weights it is sent."""

import contextlib
import fcntl
import logging
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import TextIO

from baton.request.errors import SetupError

_PREFIX, _LOCK = "baton-", "owner.lock"
_TOUCH_SECONDS = 3600

log = logging.getLogger(__name__)


class PrivateFolder:
    """Only this user can enter it. If its owner is killed, the next one removes it."""

    def __init__(self) -> None:
        # A socket's path holds about 100 bytes, so a long TMPDIR is passed over.
        parent = Path(tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < 60 else "/tmp")
        _remove_abandoned(parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._subfolders: list[Path] = []
        self._touch_at = time.monotonic() + _TOUCH_SECONDS
        self._lock = self._take_lock()

    def subfolder(self, name: str) -> Path:
        self._subfolders.append(self.path / name)
        self.keep()
        return self._subfolders[-1]

    def keep(self) -> None:
        """Cleaners of /tmp remove what looks old. Keep the files new, and put the folder back if it has gone."""
        with contextlib.suppress(OSError):  # the cleaner is still at work, or the disk is full: next time
            if not _is_ours(self.path / _LOCK):
                self._make_again()
            for folder in self._subfolders:
                folder.mkdir(exist_ok=True)
        if time.monotonic() >= self._touch_at:
            self._touch_at = time.monotonic() + _TOUCH_SECONDS
            for path in (self.path, *self.path.rglob("*")):
                with contextlib.suppress(OSError):
                    os.utime(path, follow_symlinks=False)

    def _make_again(self) -> None:
        with contextlib.suppress(FileExistsError):
            self.path.mkdir(mode=0o700)
        if self.path.lstat().st_uid != os.getuid():
            raise SetupError(f"{self.path} was removed, and another user has taken its name; start the command again")
        self.path.chmod(0o700)
        log.warning("%s was removed, and is made again; to keep it from cleaners, set TMPDIR", self.path)
        self._lock.close()
        self._lock = self._take_lock()

    def _take_lock(self) -> TextIO:
        lock = (self.path / "new.lock").open("w")
        with contextlib.suppress(OSError):  # where there are no locks, nobody can take one to remove the folder
            fcntl.flock(lock, fcntl.LOCK_EX)
        (self.path / "new.lock").rename(self.path / _LOCK)  # so it is never seen unlocked
        return lock

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()


def _is_ours(path: Path) -> bool:
    try:
        return path.lstat().st_uid == os.getuid()
    except OSError:
        return False


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # its owner lives, or it is some other folder
            if _is_ours(folder):
                with (folder / _LOCK).open() as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
