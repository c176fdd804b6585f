"""A command's private folder, for its sockets and whatever weights it is sent."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

_PREFIX, _LOCK = "baton-", "owner.lock"


class PrivateFolder:
    """Only this user can enter it. If its owner is killed, the next one removes it."""

    def __init__(self) -> None:
        # A socket's path holds about 100 bytes, so a long TMPDIR is passed over.
        parent = Path(tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < 60 else "/tmp")
        _remove_abandoned(parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._lock = (self.path / "new.lock").open("w")
        with contextlib.suppress(OSError):  # without locks, nobody will remove it
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            (self.path / "new.lock").rename(self.path / _LOCK)  # so it is never seen unlocked

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # its owner lives, or it is some other folder
            if folder.lstat().st_uid == os.getuid():
                with (folder / _LOCK).open() as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
