"""Adapters that are loaded and unloaded while the engine runs, and come back after its restart."""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

import xxhash

from baton.checkpoints.locate import ADAPTER_CONFIG, ADAPTER_WEIGHTS, locate_adapter
from baton.engine.store.patches import read_metadata
from baton.engine.store.shelf import PIECE_BYTES, Copy, Shelf, remove
from baton.engine.store.work import Turns, in_thread, result_of
from baton.request.commands import UPLOAD, EngineInfo, LoadAdapter, UnloadAdapter
from baton.request.errors import BatonError, Conflict, InvalidRequest, NotFound
from baton.request.revisions import WEIGHTS, Revision, UpdateLost, stamp_after

log = logging.getLogger(__name__)


class AdapterHost(Protocol):
    """What this needs of an engine."""

    info: EngineInfo

    def load_adapter(self, name: str, path: str, version: int | None = None) -> Future[None]: ...

    def unload_adapter(self, name: str) -> None: ...


class AdapterStore:
    def __init__(self, shelf: Shelf, engine: AdapterHost, wake: Callable[[], None]) -> None:
        self._shelf, self._engine, self._wake = shelf, engine, wake
        self._changing: set[str] = set()

    def restore(self) -> Turns[None]:
        """Do again what was done before the restart. One that fails is left out, and the router sends it again."""
        for name, revision in list(self._shelf.revisions.items()):
            if name == WEIGHTS:
                continue
            try:
                if not revision.content:
                    self._drop(name)
                elif copy := self._shelf.copies.get(name):
                    yield from result_of(self._engine.load_adapter(name, str(copy.folder), revision.version))
                else:
                    raise NotFound("its files were removed")
            except BatonError as error:
                log.warning("the adapter %s has not come back after the restart: %s", name, error.message)
                self._shelf.keep(name, None)

    def load(self, command: LoadAdapter) -> Turns[None]:
        name, upload = command.name, self._shelf.take_upload(command.update)
        if not (upload or command.path):
            raise UpdateLost("no adapter was uploaded")
        stamp = yield from self._begin(command)
        self._changing.add(name)
        copy = None
        try:
            copy, content = yield from result_of(in_thread(lambda: self._copy(command, upload), name, self._wake))
            yield from result_of(self._engine.load_adapter(name, str(copy.folder), command.version))
        except BatonError as error:
            if copy is None:
                raise
            remove(copy.folder)
            raise type(error)(error.message.replace(str(copy.folder), command.path or "the upload")) from None
        finally:
            self._changing.remove(name)
        self._shelf.keep(name, Revision(stamp, command.version, content, command.path), copy)

    def unload(self, command: UnloadAdapter) -> Turns[None]:
        stamp = yield from self._begin(command)
        if not command.stamp and command.name not in self._engine.info.adapters:
            raise NotFound(f"the adapter {command.name[:200]} is not loaded")
        self._drop(command.name)
        self._shelf.keep(command.name, Revision(stamp, None, ""))

    def _begin(self, command: LoadAdapter | UnloadAdapter) -> Turns[int]:
        """The change's stamp, once no other change of this adapter is in progress."""
        if command.name == WEIGHTS:
            raise InvalidRequest("an adapter needs a name")
        while command.name in self._changing:
            yield
        last = self._shelf.revisions.get(command.name)
        stamp = command.stamp or stamp_after(last.stamp if last else 0)
        self._shelf.check_newer(command.name, stamp)
        return stamp

    def _drop(self, name: str) -> None:
        if name in self._engine.info.adapters:
            self._engine.unload_adapter(name)

    def _copy(self, command: LoadAdapter, upload: Path | None) -> tuple[Copy, str]:
        folder = upload or self._shelf.new_folder()
        try:
            if upload is None:
                source = locate_adapter(command.path)
                for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                    shutil.copyfile(source / name, folder / name)
            elif (folder / UPLOAD).exists():
                if (config := read_metadata(folder / UPLOAD).get("adapter_config")) is None:
                    raise InvalidRequest(f"the upload's metadata needs adapter_config, the text of {ADAPTER_CONFIG}")
                (folder / ADAPTER_CONFIG).write_text(config, "utf-8")
                (folder / UPLOAD).replace(folder / ADAPTER_WEIGHTS)
            copy, digest = Copy(folder), xxhash.xxh3_128()
            for name, size in copy.sizes.items():
                for offset in range(0, size, PIECE_BYTES):
                    digest.update(copy.read(name, offset))
            if command.content not in ("", digest.hexdigest()):
                raise Conflict("it holds another adapter by now")
        except BaseException:
            remove(folder)
            raise
        return copy, digest.hexdigest()
