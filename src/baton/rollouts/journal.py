"""The ledger on disk: its changes in a SQLite table, which now and then is replaced by one whole state."""

import contextlib
import logging
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from baton.request.errors import BatonError, SetupError
from baton.rollouts.database import check_room, merge_log, open_database, opening, write_failure
from baton.rollouts.errors import DiskFull
from baton.rollouts.ledger import Capacity, DurableLedger
from baton.rollouts.ledger.changes import Change
from baton.rollouts.ledger.durable import LIFE_BITS
from baton.rollouts.samplers import Sampler

log = logging.getLogger(__name__)

# A mark is the ledger's life, shifted, plus the number of writes in it. A life's row has its last mark that survived.
_TABLES = """
CREATE TABLE queue (epoch INTEGER NOT NULL);
CREATE TABLE lives (life INTEGER PRIMARY KEY, last_mark INTEGER);
CREATE TABLE changes (mark INTEGER PRIMARY KEY, body BLOB NOT NULL);
"""
_SPARE_BYTES = 2 << 20
_TIDY_SECONDS = 1.0
_SLACK_BYTES = 256 << 10  # of changes that are not worth replacing
_BYTES_PER_WEIGHT = 8  # until a state has been written, and so measured


def rebuild(
    path: Path, bodies: Iterable[bytes], capacity: Capacity | None, samplers: dict[str, Sampler], life: int
) -> DurableLedger:
    decoder = msgspec.msgpack.Decoder(list[Change])
    try:
        return DurableLedger(capacity, samplers, life, (change for body in bodies for change in decoder.decode(body)))
    except (BatonError, ValueError, LookupError, OverflowError, TypeError, StopIteration) as error:
        raise SetupError(f"{path} is damaged: {error!r}") from None


class Journal:
    """Opens or makes a queue's folder, and rebuilds `ledger` from it."""

    def __init__(self, folder: Path, capacity: Capacity | None, samplers: dict[str, Sampler]) -> None:
        self._folder, self._spare = folder, folder / "spare"
        self.trouble: DiskFull | None = None  # while the spare room is in use
        self._size, self._bytes_per_weight = 0, float(_BYTES_PER_WEIGHT)
        self._tidy_at, self._tidied_mark, self._merged_mark = 0.0, 0, 0
        with opening(path := folder / "ledger.sqlite"):
            folder.mkdir(parents=True, exist_ok=True)
            self._database = open_database(path, _TABLES)
            self.epoch, life = self._begin_life()
            self._mark = life << LIFE_BITS
            self.ledger = rebuild(path, self._history(), capacity, samplers, life)
        self._keep_spare()

    @property
    def mark(self) -> int:
        """Of the latest write."""
        return self._mark

    def reaches(self, mark: int) -> bool:
        """Whether all that was written up to `mark` is still here. Only a power cut makes it false."""
        if mark >> LIFE_BITS in (0, self._mark >> LIFE_BITS):
            return mark <= self._mark
        row = self._database.execute("SELECT last_mark FROM lives WHERE life = ?", [mark >> LIFE_BITS]).fetchone()
        return row is not None and mark <= row[0]

    def flush(self) -> bool:
        """Store the ledger's changes. If the disk takes none, they stay for the next call."""
        if not self.ledger.changes:
            return True
        body = msgspec.msgpack.encode(self.ledger.changes)
        try:
            self._write(("INSERT INTO changes VALUES (?, ?)", (self._mark + 1, body)))
        except sqlite3.OperationalError:
            return False
        self._mark, self._size = self._mark + 1, self._size + len(body)
        self.ledger.changes.clear()
        return True

    def tidy(self) -> None:
        """Keep the file in proportion to the live rows. Call it often, after a `flush` that succeeded."""
        if time.monotonic() < self._tidy_at:
            return
        self._tidy_at = time.monotonic() + _TIDY_SECONDS
        idle, self._tidied_mark = self._mark == self._tidied_mark, self._mark
        if self.trouble:
            self._keep_spare()
        with contextlib.suppress(sqlite3.Error):  # for want of room: the changes serve as well
            if self._mark != self._merged_mark:
                self._compact()
                if idle:
                    merge_log(self._database)
                    self._merged_mark = self._mark

    def close(self) -> None:
        self._database.close()

    def _begin_life(self) -> tuple[int, int]:
        """Synced, since a life's number must not serve twice even after a power cut."""
        life, mark, epoch = self._database.execute(
            "SELECT (SELECT max(life) FROM lives), (SELECT max(mark) FROM changes), (SELECT epoch FROM queue)"
        ).fetchone()
        life, epoch = life or 0, epoch or 1 + secrets.randbits(62)
        self._database.execute("PRAGMA synchronous = FULL")
        self._write(
            ("INSERT INTO queue SELECT ? WHERE NOT EXISTS (SELECT 1 FROM queue)", (epoch,)),
            ("UPDATE lives SET last_mark = ? WHERE life = ?", (max(mark or 0, life << LIFE_BITS), life)),
            ("INSERT INTO lives VALUES (?, NULL)", (life + 1,)),
        )
        self._database.execute("PRAGMA synchronous = NORMAL")
        return epoch, life + 1

    def _history(self) -> Iterator[bytes]:
        for (body,) in self._database.execute("SELECT body FROM changes ORDER BY mark"):
            self._size += len(body)
            yield body

    def _write(self, *statements: tuple[str, tuple[object, ...]]) -> None:
        """One transaction. On a full disk it gets the room of the spare file, and of the log so far."""
        for last in (False, True):
            try:
                with self._database:
                    for statement in statements:
                        self._database.execute(*statement)
                return
            except sqlite3.OperationalError as error:
                if last:
                    raise
                self._note_trouble(write_failure(self._folder, error))
                with contextlib.suppress(sqlite3.Error):
                    merge_log(self._database)

    def _compact(self) -> None:
        weight = self.ledger.weight()
        if self._size > 2 * self._bytes_per_weight * weight + _SLACK_BYTES:
            body = msgspec.msgpack.encode([self.ledger.state()])
            with self._database:
                self._database.execute("DELETE FROM changes")
                self._database.execute("INSERT INTO changes VALUES (?, ?)", (self._mark, body))
            self._size = len(body)
            self._bytes_per_weight = max(_BYTES_PER_WEIGHT, (len(body) - _SLACK_BYTES / 2) / max(weight, 1))

    def _keep_spare(self) -> None:
        """Room for the ledger to go on in, so that a disk which something else has filled can be cleared."""
        try:
            if not self._spare.exists():
                check_room(self._folder, 0)
                self._spare.write_bytes(bytes(_SPARE_BYTES))
        except (DiskFull, OSError) as error:
            self._note_trouble(error if isinstance(error, DiskFull) else write_failure(self._folder, error))
        else:
            if self.trouble:
                log.info("the disk of %s has room again", self._folder)
            self.trouble = None

    def _note_trouble(self, trouble: DiskFull) -> None:
        if not self.trouble:
            log.warning("%s; puts wait until there is room", trouble.message)
        self.trouble = trouble
        with contextlib.suppress(OSError):
            self._spare.unlink()
