"""A storage unit on disk. A large piece of a block is a file, and a small one is a row in SQLite.

SQLite would write large ones twice, page by page. A file is named BLOCK-BEGIN-END-HASH, so it needs no index.
Which bytes of a piece were dropped is not stored: the ledger says so again when the unit joins it.
"""

import contextlib
import logging
import re
import sqlite3
import time
from bisect import bisect_right, insort
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from baton.request.errors import NotFound, SetupError
from baton.rollouts.database import check_room, merge_log, open_database, opening, sync, write_failure
from baton.rollouts.errors import DiskFull, NotStored
from baton.rollouts.messages import Bytes, ByteSpan, Drop, Piece

log = logging.getLogger(__name__)

_TABLES = """
CREATE TABLE queue (epoch INTEGER NOT NULL);
CREATE TABLE pieces (id INTEGER PRIMARY KEY, block INTEGER NOT NULL, begin INTEGER NOT NULL, data BLOB NOT NULL);
"""
_FILE_NAME = re.compile(r"(\d+)-(\d+)-(\d+)-[0-9a-f]{16}")
_FILE_BYTES = 32 << 10
_SETTLE_SECONDS = 2  # most pieces that are half dropped are soon dropped whole
_TIDY_SECONDS = 0.05  # the longest that tidying keeps clients waiting, but for one piece


@dataclass(eq=False, slots=True)
class _StoredPiece:
    block: int
    begin: int
    end: int
    place: str | int  # a file's name, or a row's id
    live: int  # bytes not dropped
    trusted: bool  # a file from before this process may have been cut short by a power cut


class _LiveSpan(NamedTuple):
    begin: int
    end: int
    piece: _StoredPiece


class DiskStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._blocks: dict[int, list[_LiveSpan]] = {}  # in order, and never overlapping
        self._abandoned: set[int] = set()
        self._first_block = 0
        self._sparse: dict[_StoredPiece, float] = {}  # since when each has been less than half live
        self._dead_rows: list[int] = []  # that a full disk did not let us delete
        self._changed_at: float | None = None  # since the log was merged
        self.damaged = False  # bytes have turned out to be lost, and the ledger has not heard of it
        if not folder.is_dir():
            raise SetupError(f"the folder {folder} is missing; bring it back, or make an empty one to give up its rows")
        with opening(path := folder / "pieces.sqlite"):
            self._database = open_database(path, _TABLES)
            (self.epoch,) = self._database.execute("SELECT coalesce(max(epoch), 0) FROM queue").fetchone()
            self._find_pieces()

    @property
    def is_untidy(self) -> bool:
        """Whether `tidy` has work that is due."""
        return bool(self._sparse) and time.monotonic() >= next(iter(self._sparse.values())) + _SETTLE_SECONDS

    def spans(self) -> list[ByteSpan]:
        return [(block, span.begin, span.end) for block, spans in self._blocks.items() for span in spans]

    def joined(self, epoch: int, first_block: int) -> None:
        """Puts that were reserved before now have been revoked, but their writes may still arrive."""
        self._first_block, self._abandoned, self.damaged = first_block, set(), False
        if not self.epoch:
            with opening(self._folder), self._database:
                self._database.execute("INSERT INTO queue VALUES (?)", [epoch])
            self.epoch = epoch

    def write_all(self, pieces: list[Piece]) -> None:
        if any(block < self._first_block or block in self._abandoned for block, _, _ in pieces):
            raise NotStored("nothing was stored: the put's reservation has ended")
        check_room(self._folder, sum(len(data) for _, _, data in pieces))
        for piece in self._store(pieces):
            self._add(piece)

    def read(self, block: int, begin: int, end: int) -> list[Bytes]:
        spans = self._blocks.get(block, [])
        parts = [(piece, max(begin, low), min(end, high)) for low, high, piece in spans[_overlap(spans, begin, end)]]
        if sum(high - low for _, low, high in parts) != end - begin:
            raise NotFound("the storage unit no longer holds these cells")
        return [self._load(*part) for part in parts]

    def drop_all(self, drop: Drop) -> None:
        self._abandoned.update(drop.abandoned)
        whole = [(block, 0, self._blocks[block][-1].end) for block in drop.abandoned if block in self._blocks]
        self._remove([piece for span in (*whole, *drop.spans) for piece in self._cut(*span)])

    def tidy(self) -> None:
        """Rewrite pieces that are mostly dropped, so that the files hold at most twice the live bytes."""
        now = time.monotonic()
        with contextlib.suppress(DiskFull, NotFound, OSError, sqlite3.Error):  # they are tried again later
            while self.is_untidy and time.monotonic() < now + _TIDY_SECONDS:
                piece = next(iter(self._sparse))
                del self._sparse[piece]
                self._sparse[piece] = now
                self._rewrite(piece)
            if self._changed_at is not None and now > self._changed_at + _SETTLE_SECONDS:
                self._changed_at = now
                merge_log(self._database)
                self._changed_at = None
                self._remove([])

    def close(self) -> None:
        self._database.close()

    def _find_pieces(self) -> None:
        rows = self._database.execute("SELECT id, block, begin, length(data) FROM pieces")
        found = [_StoredPiece(block, begin, begin + size, row, size, True) for row, block, begin, size in rows]
        useless: list[_StoredPiece] = []
        for path in self._folder.iterdir():
            if match := _FILE_NAME.fullmatch(path.name):
                block, begin, end = map(int, match.groups())
                whole = path.stat().st_size == end - begin
                (found if whole else useless).append(_StoredPiece(block, begin, end, path.name, end - begin, False))
        for piece in sorted(found, key=lambda piece: (piece.block, piece.begin, -piece.end)):
            if piece.block in self._blocks and piece.begin < self._blocks[piece.block][-1].end:
                useless.append(piece)  # a rewrite was cut off before it had removed the original
            else:
                self._add(piece)
        self._remove(useless)

    def _add(self, piece: _StoredPiece) -> None:
        span = _LiveSpan(piece.begin, piece.end, piece)
        insort(self._blocks.setdefault(piece.block, []), span, key=lambda span: span.begin)

    def _store(self, pieces: list[Piece]) -> list[_StoredPiece]:
        """All or none."""
        stored: list[_StoredPiece] = []
        try:
            with self._database:
                for block, begin, data in pieces:
                    end = begin + len(data)
                    piece = _StoredPiece(block, begin, end, 0, len(data), True)
                    stored.append(piece)
                    if len(data) >= _FILE_BYTES:
                        piece.place = f"{block}-{begin}-{end}-{xxh3_64_hexdigest(data.data)}"
                        (self._folder / piece.place).write_bytes(data.data)
                    else:
                        insert = "INSERT INTO pieces VALUES (NULL, ?, ?, ?)"
                        piece.place = self._database.execute(insert, (block, begin, data.data)).lastrowid or 0
                        self._changed_at = time.monotonic()
        except (OSError, sqlite3.OperationalError) as error:
            self._remove(piece for piece in stored if isinstance(piece.place, str))
            raise write_failure(self._folder, error) from None
        return stored

    def _load(self, piece: _StoredPiece, begin: int, end: int) -> Bytes:
        first, size = begin - piece.begin, end - begin
        try:
            if isinstance(piece.place, int):
                (blob,) = self._database.execute("SELECT data FROM pieces WHERE id = ?", [piece.place]).fetchone()
                return np.frombuffer(blob, np.uint8, size, first)
            path = self._folder / piece.place
            piece.trusted = piece.trusted or piece.place.endswith(xxh3_64_hexdigest(path.read_bytes()))
            data = np.empty(size, np.uint8)
            with path.open("rb") as file:
                file.seek(first)
                if piece.trusted and file.readinto(data.data) == size:
                    return data
        except FileNotFoundError:
            pass
        except (OSError, sqlite3.Error) as error:  # it may pass, so the piece is not given up
            raise NotFound(f"cannot read from {self._folder}: {error}") from None
        log.error("%s is damaged or gone, and its cells are lost", self._folder / str(piece.place))
        self.damaged = True
        self._remove(self._cut(piece.block, piece.begin, piece.end))
        raise NotFound(f"a file in {self._folder} is damaged or gone")

    def _cut(self, block: int, begin: int, end: int) -> list[_StoredPiece]:
        """Forget these bytes. Returns the pieces that have none left."""
        spans = self._blocks.get(block, [])
        overlap, kept, dead = _overlap(spans, begin, end), [], []
        for low, high, piece in spans[overlap]:
            kept += [_LiveSpan(*ends, piece) for ends in ((low, begin), (end, high)) if ends[0] < ends[1]]
            piece.live -= min(high, end) - max(low, begin)
            if not piece.live:
                dead.append(piece)
            elif 2 * piece.live < piece.end - piece.begin:
                self._sparse.setdefault(piece, time.monotonic())
        spans[overlap] = kept
        if not spans:
            self._blocks.pop(block, None)
        return dead

    def _remove(self, pieces: Iterable[_StoredPiece]) -> None:
        for piece in pieces:
            self._sparse.pop(piece, None)
            if isinstance(piece.place, int):
                self._dead_rows.append(piece.place)
            else:
                with contextlib.suppress(OSError):
                    (self._folder / piece.place).unlink()
        if self._dead_rows:
            self._changed_at = time.monotonic()
            with contextlib.suppress(sqlite3.OperationalError):
                with self._database:
                    self._database.executemany("DELETE FROM pieces WHERE id = ?", zip(self._dead_rows))
                self._dead_rows.clear()

    def _rewrite(self, old: _StoredPiece) -> None:
        """The copies reach the disk before the original goes, or a power cut could lose cells that were long safe."""
        spans = self._blocks[old.block]
        live = spans[_overlap(spans, old.begin, old.end)]
        copies = self._store([(old.block, begin, self._load(old, begin, end)) for begin, end, _ in live])
        try:
            if isinstance(old.place, str):  # SQLite keeps its own writes in order
                for name in [*(copy.place for copy in copies if isinstance(copy.place, str)), "."]:
                    sync(self._folder / name)
                merge_log(self._database)
        except (OSError, sqlite3.Error):
            self._remove(copies)
            raise
        self._remove(self._cut(old.block, old.begin, old.end))
        for copy in copies:
            self._add(copy)


def _overlap(spans: list[_LiveSpan], begin: int, end: int) -> slice:
    first = bisect_right(spans, begin, key=lambda span: span.end)
    return slice(first, bisect_right(spans, end - 1, key=lambda span: span.begin) if begin < end else first)
