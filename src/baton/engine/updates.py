"""New weights: checked and loaded beside the old ones, and kept on disk so that a restart comes back on them."""

import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from threading import Thread

import msgspec
import numpy as np

from baton.backends.base import Backend
from baton.backends.step import Span
from baton.checkpoints import open_checkpoint
from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.locate import INDEX, shard_names
from baton.engine.model import Weights, token_ids
from baton.request.errors import BatonError, Conflict, InvalidRequest

_UPLOAD = "upload.safetensors"
_CURRENT = "current.json"
_SETTINGS = ("config.json", "quantize_config.json", INDEX)
_SIZES = ("model_type", "hidden_size", "intermediate_size", "num_attention_heads", "n_embd", "n_head")


class _Current(msgspec.Struct):
    folder: str
    version: int


@dataclass(frozen=True)
class _Staged:
    weights: Weights
    folder: Path


class WeightStore:
    """Each update is copied to a folder of its own, because trainers overwrite and delete theirs."""

    def __init__(
        self, folder: Path, base: Checkpoint, backend: Backend, wake: Callable[[], None], context: int | None = None
    ) -> None:
        self._context = context
        self._folder, self._base, self._backend, self._wake = folder, base, backend, wake
        self._loading: Future[_Staged] | None = None
        self._staged: _Staged | None = None
        self._current: _Current | None = None
        folder.mkdir(exist_ok=True)
        if (folder / _CURRENT).exists():
            self._current = msgspec.json.decode((folder / _CURRENT).read_bytes(), type=_Current)
        self._remove_unused()

    @property
    def has_staged(self) -> bool:
        return self._staged is not None

    def load_current(self) -> tuple[Weights, int]:
        if self._current is None:
            return Weights.load(self._base, self._backend, self._context), 0
        return Weights.load(
            self._open(self._folder / self._current.folder), self._backend, self._context
        ), self._current.version

    def upload(self, offset: int, data: bytes) -> None:
        path = self._folder / _UPLOAD
        size = path.stat().st_size if offset and path.exists() else 0
        if offset != size:
            raise Conflict(f"the upload has {size} bytes so far, so a piece cannot start at {offset}")
        try:
            with path.open("ab" if offset else "wb") as file:
                file.write(data)
        except OSError as error:
            raise BatonError(f"cannot store the upload: {error}") from None

    def begin_staging(self, source: str | None, serving: Weights) -> None:
        """Returns at once; see `finish_staging`."""
        if self._loading is not None:
            raise Conflict("other weights are being loaded")
        if source is None and not (self._folder / _UPLOAD).exists():
            raise InvalidRequest("no weights were uploaded")
        self._staged = None
        loading = self._loading = Future()

        def load() -> None:
            try:
                loading.set_result(self._stage(source, serving))
            except BatonError as error:
                loading.set_exception(error)
            except Exception as error:  # a full disk, say: the old weights must go on serving whatever it is
                loading.set_exception(BatonError(f"cannot load the weights: {type(error).__name__}: {error}"))
            self._wake()

        Thread(target=load, name="weights", daemon=True).start()

    def finish_staging(self) -> bool:
        """False while they are loading. Raises if they are refused."""
        if self._loading is None or not self._loading.done():
            return False
        loading, self._loading = self._loading, None
        try:
            self._try_out(loading.result().weights)
            self._staged = loading.result()
        finally:
            self._remove_unused()
        return True

    def commit(self, version: int) -> Weights:
        if self._staged is None:
            raise Conflict("no weights are staged")
        staged, current = self._staged, _Current(self._staged.folder.name, version)
        try:
            (self._folder / "next.json").write_bytes(msgspec.json.encode(current))
            (self._folder / "next.json").replace(self._folder / _CURRENT)
        except OSError as error:
            raise BatonError(f"cannot record the new weights: {error}") from None
        self._current = current
        self.discard()
        return staged.weights

    def discard(self) -> None:
        if self._loading is not None:
            raise Conflict("weights are being loaded")
        self._staged = None
        (self._folder / _UPLOAD).unlink(missing_ok=True)
        self._remove_unused()

    def _stage(self, source: str | None, serving: Weights) -> _Staged:
        folder = Path(tempfile.mkdtemp(prefix="weights-", dir=self._folder))
        if source is None:
            (self._folder / _UPLOAD).replace(folder / _UPLOAD)
        else:
            self._copy(Path(source).expanduser(), folder)
        checkpoint = self._open(folder)
        checkpoint.name = source or "the upload"  # for errors, which would name the served model or the copy
        weights = Weights.load(checkpoint, self._backend, self._context)
        _require_equal("the count of layers", *(len(each.network.cache_shape.layers) for each in (weights, serving)))
        for name in ("cache_shape", "vocab_size", "context"):
            _require_equal(name, getattr(weights.network, name), getattr(serving.network, name))
        return _Staged(weights, folder)

    def _copy(self, source: Path, folder: Path) -> None:
        if not (source / "config.json").is_file():
            raise InvalidRequest(f"{source} is not a model's folder: it has no config.json", param="path")
        config = open_checkpoint(str(source)).config  # here, errors name the trainer's files and not the copies
        for name in _SIZES:
            if name in config and name in self._base.config:
                _require_equal(name, config[name], self._base.config[name])
        if (tokenizer := source / "tokenizer.json").exists():
            served = token_ids(self._base.text_files["tokenizer.json"])
            if token_ids(tokenizer.read_text("utf-8-sig")) != served:
                raise InvalidRequest(f"{tokenizer} has other tokens than the served model's")
        for name in [*_SETTINGS, *shard_names(source)]:
            if (source / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / name, folder / name)

    def _open(self, folder: Path) -> Checkpoint:
        return self._base.with_file(folder / _UPLOAD) if (folder / _UPLOAD).exists() else open_checkpoint(str(folder))

    def _try_out(self, weights: Weights) -> None:
        """A diverged training run has the right shapes, and would fail every request."""
        network = weights.network
        executor = self._backend.executor(network, self._backend.cache(network.cache_shape, 1, 1), network.vocab_size)
        if not np.isfinite(executor.logits([Span([0, 1], 0, [0], 1, state=0)])).all():
            raise InvalidRequest("the new weights give logits that are NaN or infinite")

    def _remove_unused(self) -> None:
        used = {self._current and self._current.folder, self._staged and self._staged.folder.name}
        for folder in self._folder.glob("weights-*"):
            if folder.name not in used:
                shutil.rmtree(folder, ignore_errors=True)


def _require_equal(name: str, new: object, served: object) -> None:
    if new != served:
        raise InvalidRequest(f"the new weights are of another model: {name} is {new}, and the served one has {served}")
