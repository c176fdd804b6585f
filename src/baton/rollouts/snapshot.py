"""Snapshots: a ZIP file of `manifest.json`, and `cells.bin` with each of its columns' bytes in order.

Nothing in it names a unit, so it loads into a queue with any number of them. ZIP's checksums find damage.
"""

import asyncio
import contextlib
import os
import uuid
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self, TypeVar

import msgspec
import numpy as np

from baton.request.errors import InvalidRequest
from baton.rollouts.errors import RowsLost
from baton.rollouts.messages import Cells, PartitionState, Pinned, Placement, Restore
from baton.rollouts.units import UnitLost, Units

T = TypeVar("T")

VERSION = 1
_STEP_BYTES = 32 << 20  # held in memory at once, unless one block is larger


class _Versioned(msgspec.Struct):
    version: int


class _Manifest(_Versioned):
    partitions: list[PartitionState]
    cells: list[Cells]


async def write(path: Path, pinned: Pinned, units: Units) -> None:
    """`path` is replaced only by a whole snapshot that has reached the disk."""
    cells = [Cells(partition, rows, run.column) for partition, rows, run in pinned.runs]
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("manifest.json", msgspec.json.encode(_Manifest(VERSION, pinned.partitions, cells)))
                with archive.open("cells.bin", "w", force_zip64=True) as entry:
                    for step in _steps([run for _, _, run in pinned.runs], lambda run: sum(run.column.sizes)):
                        await asyncio.to_thread(entry.write, (await units.read([step]))[0].data)
            file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())
        draft.replace(path)
    except UnitLost as error:
        hit = [(partition, rows) for partition, rows, run in pinned.runs if run.unit == error.unit]
        rows = [row for partition, own in hit if partition == hit[0][0] for row in own]
        raise RowsLost.about(hit[0][0], rows, f"not saved: {error.message}") from error
    finally:
        draft.unlink(missing_ok=True)


class SnapshotReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._explained(), contextlib.ExitStack() as files:
            archive = files.enter_context(zipfile.ZipFile(path))
            text = archive.read("manifest.json")
            if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
                raise InvalidRequest(f"{path} is a snapshot of version {version}, and this Baton reads {VERSION}")
            manifest = msgspec.json.decode(text, type=_Manifest)
            if archive.getinfo("cells.bin").file_size != sum(sum(cells.column.sizes) for cells in manifest.cells):
                raise zipfile.BadZipFile("its cells and its manifest differ in size")
            self._cells = files.enter_context(archive.open("cells.bin"))
            self._files = files.pop_all()
        self.restore = Restore(manifest.partitions, manifest.cells)

    async def send(self, placements: list[Placement], units: Units) -> None:
        """Placements come in the file's order, and reading its last byte checks its checksum."""
        for step in _steps(placements, lambda place: place.end - place.begin):
            await units.write(zip(step, await asyncio.to_thread(self._read, step), strict=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def _read(self, step: list[Placement]) -> list[np.ndarray]:
        with self._explained():
            return [np.frombuffer(self._cells.read(place.end - place.begin), np.uint8) for place in step]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, KeyError, EOFError, NotImplementedError, msgspec.DecodeError) as error:
            raise InvalidRequest(f"{self._path} is damaged, or is not a snapshot: {error}") from error


def _steps(items: list[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    step: list[T] = []
    total = 0
    for item in items:
        step.append(item)
        total += size(item)
        if total >= _STEP_BYTES:
            yield step
            step, total = [], 0
    if step:
        yield step
