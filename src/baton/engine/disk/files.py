"""A folder of checked blocks of bytes, by key, within a size. Any number of threads and engines may share it.

A file is the xxh3-128 of its key and its bytes, and then those bytes. So a torn, damaged or misplaced one is a miss.
"""

import contextlib
import logging
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import xxhash

from baton.backends.base import Bytes
from baton.request.errors import SetupError

log = logging.getLogger(__name__)

_LAYOUT = "baton-kv-1"  # another layout takes another folder
_OURS = re.compile(r"[0-9a-f]{64}|partial-\w+")
_CHECK_BYTES = 16
_SMALLEST_FILE = 4096  # on disk


class BlockFiles:
    def __init__(self, parent: str, limit: int) -> None:
        self.limit = limit
        self._folder = Path(parent).expanduser() / _LAYOUT
        self._room = 0  # that may be written before the folder is measured again
        self._failing = False
        try:
            self._make_folder()
        except OSError as error:
            raise SetupError(f"--kv-disk cannot use {self._folder} as a private folder: {error.strerror}") from None

    def __contains__(self, key: bytes) -> bool:
        return os.path.isfile(self._path(key))  # noqa: PTH113 - unlike pathlib's, it never raises

    def read(self, key: bytes, size: int) -> Bytes | None:
        data = np.empty(_CHECK_BYTES + size, np.uint8)
        with contextlib.suppress(OSError):
            with self._path(key).open("rb") as file:
                whole = file.readinto(data.data) == len(data) and not file.read(1)
            if whole and data[:_CHECK_BYTES].tobytes() == _check(key, data[_CHECK_BYTES:]):
                return data[_CHECK_BYTES:]
            self._path(key).unlink()  # so that it is written again
        return None

    def touch(self, key: bytes, used_ns: int) -> bool:
        """False if there is no such block. Those with the oldest time of use go first."""
        try:
            os.utime(self._path(key), ns=(used_ns, used_ns))
        except OSError:
            return False
        return True

    def write(self, key: bytes, data: Bytes, used_ns: int) -> bool:
        """For one thread of an engine. False if the disk refuses."""
        try:
            self._make_room(stored_bytes(data.size))
            with tempfile.NamedTemporaryFile(prefix="partial-", dir=self._folder) as file:
                file.write(_check(key, data))
                file.write(data.reshape(-1).data)
                file.flush()
                os.utime(file.name, ns=(used_ns, used_ns))
                with contextlib.suppress(FileExistsError):
                    os.link(file.name, self._path(key))
        except OSError as error:
            if not self._failing:
                log.warning("prefixes cannot be written to %s: %s", self._folder, error.strerror)
            self._failing, self._room = True, 0
            return False
        self._failing = False
        return True

    def _path(self, key: bytes) -> Path:
        return self._folder / key.hex()

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._folder.stat().st_uid != os.geteuid():
            raise PermissionError(1, "it belongs to another user")
        self._folder.chmod(0o700)

    def _make_room(self, size: int) -> None:
        """Other engines write here too, so the folder is measured after each twentieth of the limit."""
        if size > self._room:
            self._make_folder()
            self._room = max(size, self.limit // 20)
            files = sorted(self._files())
            excess = sum(size for _, size, _ in files) + self._room - self.limit
            for _, stored, path in files:
                if excess <= 0:
                    break
                Path(path).unlink(missing_ok=True)
                excess -= stored
        self._room -= size

    def _files(self) -> list[tuple[int, int, str]]:
        found, now = [], time.time_ns()
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                if _OURS.fullmatch(entry.name) and entry.is_file():
                    status = entry.stat()
                    used = status.st_mtime_ns if status.st_mtime_ns < now + 10**9 else 0  # the clock was set back
                    found.append((used, max(status.st_size, _SMALLEST_FILE), entry.path))
        return found


def stored_bytes(size: int) -> int:
    return max(_CHECK_BYTES + size, _SMALLEST_FILE)


def _check(key: bytes, data: Bytes) -> bytes:
    digest = xxhash.xxh3_128(key)
    digest.update(data.reshape(-1).data)
    return digest.digest()
