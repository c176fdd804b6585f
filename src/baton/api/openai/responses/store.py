"""Recent responses, for `previous_response_id`. They last no longer than the command, so they need no version."""

import asyncio
import contextlib
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from baton.api.openai.responses.conversation import Item
from baton.request.errors import Unavailable

MAX_RESPONSES = 10_000
MAX_BYTES = 256 << 20
MAX_HISTORY_VALUES = 1_000_000  # a history grows with each turn, and nothing else runs while it is decoded

_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS responses (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, client TEXT, size INTEGER, output BLOB, response BLOB, input BLOB
);
CREATE INDEX IF NOT EXISTS usage ON responses (client, number, size);
"""
_ROW = "FROM responses WHERE client = ? AND id = ?"

T = TypeVar("T")

log = logging.getLogger(__name__)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_of_item(name: str) -> str:
    return f"resp_{name.partition('_')[2].partition('_')[0]}"


class ResponseStore:
    """API workers share the file in `folder`. A response holds its whole history, so it outlives the ones before it."""

    def __init__(self, folder: str | None) -> None:
        self._path = Path(folder, "responses.sqlite") if folder else None
        self._private: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, "responses")

    async def put(self, client: str, history: list[Item], response: dict[str, Any]) -> bool:
        """Says whether it is stored. A full disk must not cost the client its reply."""

        def insert(database: sqlite3.Connection) -> bool:
            output = [_without_logprobs(item) for item in response["output"]]
            blobs = [msgspec.json.encode(value) for value in (output, response, history)]
            size, values = sum(map(len, blobs)), sum(map(blobs[-1].count, (b",", b"[", b"{")))
            if size > MAX_BYTES // 4 or values > MAX_HISTORY_VALUES:
                return False
            database.execute("BEGIN IMMEDIATE")
            _make_room(database, size)
            row = response["id"], client, size, *blobs
            database.execute("INSERT INTO responses VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)
            return True

        try:
            return await self._run(insert)
        except Unavailable as error:
            log.warning("%s", error.message)
            return False

    async def response(self, client: str, name: str) -> bytes | None:
        """As JSON."""
        row = await self._row("response", client, name)
        return row[0] if row else None

    async def output(self, client: str, name: str) -> list[Item]:
        row = await self._row("output", client, name)
        return msgspec.json.decode(row[0], type=list[Item]) if row else []

    async def history(self, client: str, name: str) -> list[Item] | None:
        """All items up to the response's last."""
        row = await self._row("input, output", client, name)
        return [item for blob in row for item in msgspec.json.decode(blob)] if row else None

    async def delete(self, client: str, name: str) -> bool:
        return await self._run(lambda database: database.execute(f"DELETE {_ROW}", (client, name)).rowcount > 0)

    async def _row(self, columns: str, client: str, name: str) -> list[bytes]:
        query = f"SELECT {columns} {_ROW}"
        return list(await self._run(lambda database: database.execute(query, (client, name)).fetchone() or ()))

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._transact, work)
        except sqlite3.Error as error:
            raise Unavailable(f"The store of responses cannot be used: {error}.") from None

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with contextlib.ExitStack() as stack:
            if self._path:  # opened each time, so that the workers still share one file after it was removed
                database = stack.enter_context(contextlib.closing(_open(str(self._path))))
            else:  # SQLite's nameless file, which goes with the process
                database = self._private = self._private or _open("")
            with database:
                return work(database)


def _open(path: str) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=30)
    database.executescript(_SCHEMA)
    return database


def _make_room(database: sqlite3.Connection, size: int) -> None:
    """The client that holds the most loses its oldest, so a busy key does not push out a quiet one's responses."""
    query = "SELECT client, count(*), sum(size) FROM responses GROUP BY client"
    counts, sizes = dict[str, int](), dict[str, int]()
    for client, count, total in database.execute(query).fetchall():
        counts[client], sizes[client] = count, total
    while (too_many := sum(counts.values()) >= MAX_RESPONSES) or sum(sizes.values()) + size > MAX_BYTES:
        client = max(counts, key=(counts if too_many else sizes).__getitem__)
        oldest = "SELECT number, size FROM responses WHERE client = ? ORDER BY number LIMIT 1"
        number, freed = database.execute(oldest, (client,)).fetchone()
        database.execute("DELETE FROM responses WHERE number = ?", (number,))
        counts[client] -= 1
        sizes[client] -= freed


def _without_logprobs(item: Item) -> Item:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
