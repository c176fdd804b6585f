"""The files: uploads, the current copy of each thing, and the record from which a restarted engine finds them.

Trainers overwrite and delete their folders, so everything is copied here. Cleaners remove this folder too, so each
copy's files stay open, and are written again from there.
"""

import contextlib
import logging
import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path
from threading import Lock, Thread

import msgspec

from baton.request.errors import BatonError, InvalidRequest
from baton.request.revisions import Revision, UpdateLost

log = logging.getLogger(__name__)

PIECE_BYTES = 1 << 20
MAX_UPLOADS = 8  # the oldest is dropped beyond this; they pile up only if their routers die
MAX_UNLOADED = 64  # names of unloaded adapters that are remembered
_RECORD = "current.json"
_MEND_SECONDS = 0.25


class _Entry(msgspec.Struct):
    revision: Revision
    folder: str = ""
    files: list[str] = []


class Copy:
    def __init__(self, folder: Path, files: list[str] | None = None) -> None:
        self.folder = folder
        self.sizes: dict[str, int] = {}
        self._descriptors: dict[str, int] = {}
        self._restoring = Lock()
        for name in files or sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()):
            self._descriptors[name] = descriptor = os.open(folder / name, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self.sizes[name] = os.fstat(descriptor).st_size

    def read(self, name: str, offset: int) -> bytes:
        return os.pread(self._descriptors[name], PIECE_BYTES, offset)

    def missing(self) -> list[str]:
        return [name for name in self.sizes if not (self.folder / name).exists()]

    def restore(self) -> None:
        with self._restoring:
            for name in self.missing():
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                with (self.folder / "restoring").open("wb") as file:
                    for offset in range(0, self.sizes[name], PIECE_BYTES):
                        file.write(self.read(name, offset))
                (self.folder / "restoring").replace(self.folder / name)


class Shelf:
    """Its keys are adapters' names, and `WEIGHTS`. The step loop owns it, but any thread may call `new_folder`."""

    def __init__(self, folder: Path) -> None:
        self.revisions: dict[str, Revision] = {}
        self.copies: dict[str, Copy] = {}  # a restart may leave a revision without one
        self._folder = folder
        self._uploads: dict[str, Path] = {}  # by update
        self._mender: Thread | None = None
        self._mend_at = 0.0
        with contextlib.suppress(OSError, msgspec.DecodeError):
            for item, entry in msgspec.json.decode((folder / _RECORD).read_bytes(), type=dict[str, _Entry]).items():
                self.revisions[item] = entry.revision
                with contextlib.suppress(OSError):
                    self.copies |= {item: Copy(folder / entry.folder, entry.files)} if entry.files else {}
        for unused in set(folder.glob("copy-*")) - {copy.folder for copy in self.copies.values()}:
            remove(unused)

    def new_folder(self) -> Path:
        self._make_home()
        return Path(tempfile.mkdtemp(prefix="copy-", dir=self._folder))

    def upload(self, update: str, name: str, offset: int, data: bytes) -> None:
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name or not Path(name).name:
            raise InvalidRequest(f"{name[:200]!r} is not the name of a file within a folder")
        try:
            if update not in self._uploads and not offset:
                if len(self._uploads) >= MAX_UPLOADS:
                    self.discard(next(iter(self._uploads)))
                self._uploads[update] = self.new_folder()
            path = self._uploads[update] / name if update in self._uploads else None
            size = path.stat().st_size if offset and path and path.exists() else 0
            if path is None or offset != size:
                raise UpdateLost(f"the upload has {size} bytes so far, so a piece cannot start at {offset}")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab" if offset else "wb") as file:
                file.write(data)
        except OSError as error:
            raise BatonError(f"cannot store the upload: {error}") from None

    def take_upload(self, update: str) -> Path | None:
        """Its folder, which is the caller's from now on."""
        return self._uploads.pop(update, None)

    def discard(self, update: str) -> None:
        if folder := self.take_upload(update):
            remove(folder)

    def check_newer(self, item: str, stamp: int) -> None:
        if item in self.revisions and stamp < self.revisions[item].stamp:
            raise UpdateLost("a later update has come between")

    def keep(self, item: str, revision: Revision | None, copy: Copy | None = None) -> None:
        """It cannot fail: an engine that restarts without its record is merely behind."""
        self.revisions.pop(item, None)
        old = self.copies.pop(item, None)
        self.revisions |= {item: revision} if revision else {}
        self.copies |= {item: copy} if copy else {}
        for name in [name for name, each in self.revisions.items() if not each.content][:-MAX_UNLOADED]:
            del self.revisions[name]
        try:
            self._write_record()
        except OSError as error:
            log.warning("a restart would lose the last update, which cannot be recorded: %s", error)
        if old:
            remove(old.folder)

    def read(self, item: str, content: str, name: str, offset: int) -> tuple[dict[str, int], bytes]:
        copy = self.copies.get(item)
        if copy is None or self.revisions[item].content != content or (name and name not in copy.sizes):
            raise UpdateLost("the engine does not have that copy any more")
        if name and not 0 <= offset <= copy.sizes[name]:
            raise InvalidRequest(f"{name} has {copy.sizes[name]} bytes, so a piece cannot start at {offset}")
        return copy.sizes, copy.read(name, offset) if name else b""

    def mend(self) -> None:
        """Call it often. It writes again what was removed, off the step loop."""
        if not self.revisions or time.monotonic() < self._mend_at or (self._mender and self._mender.is_alive()):
            return
        self._mend_at = time.monotonic() + _MEND_SECONDS
        if damaged := [copy for copy in self.copies.values() if copy.missing()]:
            self._mender = Thread(target=self._restore, args=(damaged,), name="store", daemon=True)
            self._mender.start()
        elif not (self._folder / _RECORD).exists():
            with contextlib.suppress(OSError):
                self._write_record()

    def _restore(self, copies: list[Copy]) -> None:
        try:
            self._make_home()
            for copy in copies:
                copy.restore()
        except OSError as error:
            log.warning("cannot restore the removed files of an update: %s", error)
            self._mend_at = time.monotonic() + 60

    def _make_home(self) -> None:
        self._folder.parent.mkdir(mode=0o700, exist_ok=True)
        if self._folder.parent.stat().st_uid != os.getuid():
            raise PermissionError(f"{self._folder.parent} now belongs to another user")
        self._folder.mkdir(exist_ok=True)

    def _write_record(self) -> None:
        entries = {item: _Entry(revision) for item, revision in self.revisions.items()}
        for item, copy in self.copies.items():
            entries[item].folder, entries[item].files = copy.folder.name, list(copy.sizes)
        self._make_home()
        (self._folder / "next.json").write_bytes(msgspec.json.encode(entries))
        (self._folder / "next.json").replace(self._folder / _RECORD)


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
