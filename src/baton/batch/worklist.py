"""Which rows of a batch are still to be answered. The output file is the only record of those that are not."""

import contextlib
import fcntl
import os
import shutil
import sqlite3
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from baton.api.responses import one_line_json
from baton.batch.rows import ID_PREFIX, ReplyLine, Row, read_rows
from baton.request.errors import SetupError

# `name` is the custom id as JSON. Only a request that can be sent claims its name, in `claim`.
_SCHEMA = """
CREATE TABLE rows (
    line INTEGER PRIMARY KEY, id TEXT UNIQUE, name BLOB, claim BLOB UNIQUE, route TEXT, fault TEXT, body BLOB
);
CREATE TABLE done (line INTEGER PRIMARY KEY);
CREATE TABLE dropped (offset INTEGER PRIMARY KEY);
"""


@contextlib.contextmanager
def open_worklist(source: Path, output: Path) -> Iterator["Worklist"]:
    """The rows wait in SQLite's nameless file on disk, so memory does not grow with their number."""
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(contextlib.closing(sqlite3.connect("", check_same_thread=False)))
        try:
            yield Worklist(database, source, output, stack)
        except sqlite3.OperationalError as error:
            raise SetupError(f"cannot keep a copy of {source} in the temporary folder: {error}; see TMPDIR") from None


class Worklist:
    def __init__(self, database: sqlite3.Connection, source: Path, output: Path, stack: contextlib.ExitStack) -> None:
        self.total = self.done = self.failed = 0  # the last two count what earlier runs wrote
        self._database, self._path, self._stack = database, output, stack
        database.executescript(_SCHEMA)
        for row in read_rows(source):
            self._add(row)
        if not self.total:
            raise SetupError(f"{source} has no requests")
        with self._output_errors():
            if output.exists() and output.samefile(source):
                raise SetupError(f"{output} is the input too: give another file for the replies")
            self._file = self._locked(output)
            if stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
                self._resume()

    def pending(self) -> Iterator[Row]:
        query = "SELECT line, id, name, route, body, fault FROM rows WHERE line NOT IN done ORDER BY line"
        for line, row_id, name, *rest in self._database.execute(query):
            yield Row(line, row_id, msgspec.json.decode(name), *rest)

    def write(self, reply: ReplyLine) -> None:
        """When this returns, the line outlives the process."""
        data = memoryview(one_line_json(reply) + b"\n")
        with self._output_errors():
            while data:
                data = data[self._file.write(data) :]

    def _add(self, row: Row) -> None:
        name = msgspec.json.encode(row.custom_id)
        if not row.fault and (first := self._one("SELECT line FROM rows WHERE claim = ?", name)):
            row = Row.faulty(row.line, row.custom_id, f"line {first} has the same `custom_id`. Give each its own.")
        values = row.line, row.id, name, None if row.fault else name, row.route, row.fault, row.body
        self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", values)
        self.total += 1

    def _resume(self) -> None:
        drops, ends_a_line = 0, True
        for number, offset, line, is_last in self._lines():
            if line.strip() and not self._stays(line, number, is_last):
                self._database.execute("INSERT INTO dropped VALUES (?)", (offset,))
                drops += 1
                if drops == 1 and is_last:  # as after a kill, which needs no copy of the file
                    self._file.truncate(offset)
                    return
            else:
                ends_a_line = line.endswith(b"\n")
        if drops:
            self._rewrite()
        if not ends_a_line:
            self._file.write(b"\n")

    def _stays(self, line: bytes, number: int, is_last: bool) -> bool:
        """A torn line goes. So does a failure whose row has been mended or removed, or that was the server's."""
        try:
            reply = msgspec.json.decode(line.removeprefix(b"\xef\xbb\xbf"), type=ReplyLine)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            if is_last and line.startswith((b"{", b"\0")) and not isinstance(error, msgspec.ValidationError):
                return False
            raise SetupError(f"{self._path}, line {number}, is not a batch's reply: give another file") from None
        status = reply.response.status_code if reply.response else 400
        namesake = self._one("SELECT line FROM rows WHERE claim = ?", msgspec.json.encode(reply.custom_id))
        is_ours = reply.id.startswith(ID_PREFIX)
        row = self._one("SELECT line FROM rows WHERE id = ?", reply.id) if is_ours else namesake
        if status != 200 and (row is None or status not in (400, 413, 422)):
            return False
        if row is None and namesake is not None:
            changed = f"{self._path}, line {number}, answers another request than line {namesake} of the input"
            raise SetupError(f"{changed}, which has the same custom_id: delete that line, or give another file")
        if row is not None and self._database.execute("INSERT OR IGNORE INTO done VALUES (?)", (row,)).rowcount:
            self.done += 1
            self.failed += status != 200
        return True

    def _rewrite(self) -> None:
        """Without the dropped lines. A kill leaves the old file or the new one."""
        path = self._path.resolve()
        copy = path.with_name(f"{path.name}.resuming")
        file = self._locked(copy)
        file.truncate(0)
        with copy.open("ab") as buffered:
            for _, offset, line, _ in self._lines():
                if self._one("SELECT 1 FROM dropped WHERE offset = ?", offset) is None:
                    buffered.write(line)
        os.fsync(file.fileno())
        shutil.copymode(path, copy)
        copy.replace(path)
        self._file = file

    def _lines(self) -> Iterator[tuple[int, int, bytes, bool]]:
        """Of the output: the number, the offset, the line, and whether it is the last."""
        offset = 0
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                yield number, offset, line, not file.peek(1)
                offset += len(line)

    def _locked(self, path: Path) -> BinaryIO:
        file = self._stack.enter_context(path.open("ab", buffering=0))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another batch is writing {self._path}") from None
        return file

    def _one(self, query: str, value: object) -> int | None:
        found = self._database.execute(query, (value,)).fetchone()
        return int(found[0]) if found else None

    @contextlib.contextmanager
    def _output_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"cannot write {self._path}: {error.strerror}") from None
