"""What the ledger's and the units' SQLite files have in common."""

import contextlib
import os
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from baton.request.errors import SetupError
from baton.rollouts.errors import DiskFull

VERSION = 1  # of everything under `--data`
_APPLICATION = int.from_bytes(b"BTNQ")
_LOCK_SECONDS = 2  # a killed process may still be letting go
_MARGIN_BYTES = 64 << 20

# A commit is one write to the log, which outlives the process. The log is synced only when it is merged.
_SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = OFF;
PRAGMA journal_size_limit = 4194304;
"""


@contextlib.contextmanager
def opening(path: Path) -> Iterator[None]:
    """Turns what can go wrong with a file of `--data` at the start into one line."""
    try:
        yield
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise SetupError(f"another queue is using {path.parent}") from None
        raise SetupError(f"cannot use {path}: {error}") from None
    except OSError as error:
        raise SetupError(f"cannot use {error.filename or path}: {error.strerror}") from None


def open_database(path: Path, tables: str) -> sqlite3.Connection:
    """Locks the file for this process, and makes the tables if it is new."""
    database = sqlite3.connect(path, _LOCK_SECONDS)
    database.execute("PRAGMA locking_mode = EXCLUSIVE")
    application, version = database.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
    is_new = not application and not database.execute("SELECT 1 FROM sqlite_master").fetchone()
    if not is_new and application != _APPLICATION:
        raise SetupError(f"{path} is not a file of Baton's queue")
    if not is_new and version != VERSION:
        raise SetupError(f"{path} has the format version {version}, and this Baton reads {VERSION}")
    database.executescript(f"PRAGMA auto_vacuum = FULL; {_SETTINGS}" if is_new else _SETTINGS)
    if is_new:
        names = f"PRAGMA application_id = {_APPLICATION}; PRAGMA user_version = {VERSION};"
        database.executescript(f"BEGIN; {tables} {names} COMMIT;")
    return database


def merge_log(database: sqlite3.Connection) -> None:
    """Syncs all that was committed, and gives the log's room back."""
    database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def check_room(folder: Path, size: int) -> None:
    """New cells leave a margin free, so that rows can still be taken, acknowledged and cleared."""
    disk = shutil.disk_usage(folder)
    if disk.free - size < (margin := min(_MARGIN_BYTES, disk.total // 4)):
        raise DiskFull(f"the disk of {folder} is full: {disk.free:,} bytes are free, and the queue leaves {margin:,}")


def write_failure(folder: Path, error: OSError | sqlite3.Error) -> DiskFull:
    cause = error.strerror if isinstance(error, OSError) else error
    return DiskFull(f"the disk of {folder} is full or failing: {cause}")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
