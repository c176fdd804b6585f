"""New weights: checked and loaded beside the old ones, and kept on disk so that a restart comes back on them."""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from baton.backends.base import Backend
from baton.backends.step import Span
from baton.checkpoints import open_checkpoint
from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.locate import INDEX, MODULE_FILES, shard_names
from baton.checkpoints.locate import WEIGHTS as WEIGHTS_FILE
from baton.engine.model import Weights, token_ids
from baton.engine.store import patches
from baton.engine.store.shelf import Copy, Shelf, remove
from baton.engine.store.work import Turns, in_thread, result_of
from baton.request.commands import UPLOAD, StageWeights, TensorLayout, UpdateWeights
from baton.request.errors import BatonError, Conflict, InvalidRequest
from baton.request.revisions import WEIGHTS, Revision, UpdateLost, stamp_after

log = logging.getLogger(__name__)

_SETTINGS = ("config.json", "quantize_config.json", INDEX, *MODULE_FILES)
_SIZES = ("model_type", "hidden_size", "intermediate_size", "num_attention_heads", "n_embd", "n_head")


@dataclass(frozen=True)
class _Loaded:
    weights: Weights
    checkpoint: Checkpoint
    copy: Copy


@dataclass(eq=False)
class _Staging:
    update: str
    loading: Future[_Loaded]
    passed: bool = False  # loaded and tried out


class WeightStore:
    """New weights are staged, then decided on, and then committed, once running requests allow it.

    From the decision on they are the engine's `revision`: no request starts under the old ones, even after a restart.
    """

    def __init__(
        self, folder: Path, base: Checkpoint, backend: Backend, wake: Callable[[], None], context: int | None = None
    ) -> None:
        self.shelf, self.wake = Shelf(folder), wake
        self.newest: Revision | None = None  # the newest that it has heard of
        self._base, self._backend, self._context = base, backend, context
        self._checkpoint = base  # of `revision`
        self._staging: _Staging | None = None
        self._decided: Weights | None = None

    @property
    def revision(self) -> Revision:
        return self.shelf.revisions.get(WEIGHTS) or Revision(0, 0, self._base.content_hash)

    def load_current(self) -> tuple[Weights, int]:
        """If its copy is damaged, the engine starts from its first weights, and says that it is behind."""
        if revision := self.shelf.revisions.get(WEIGHTS):
            try:
                if (copy := self.shelf.copies.get(WEIGHTS)) is None:
                    raise Conflict("its files were removed")
                if (checkpoint := self._open(copy.folder)).content_hash != revision.content:
                    raise Conflict("its files have changed")
                weights, self._checkpoint = Weights.load(checkpoint, self._backend, self._context), checkpoint
                return weights, revision.version or 0
            except BatonError as error:
                log.warning("weight version %s cannot be loaded again: %s", revision.version, error.message)
                self.newest = self.shelf.revisions.pop(WEIGHTS)
        return Weights.load(self._base, self._backend, self._context, cached=True), 0

    def layouts(self) -> dict[str, TensorLayout]:
        return patches.layouts(self._checkpoint.tensors)

    def stage(self, command: StageWeights, serving: Weights) -> Turns[None]:
        """One update is staged at a time. A trainer's takes the place of any other; a catch-up waits its turn."""
        upload = self.shelf.take_upload(command.update)
        if upload is None and command.folder is None:
            raise UpdateLost("no weights were uploaded")
        if command.content and self._staging and not self._staging.loading.done():
            if upload:
                remove(upload)
            raise UpdateLost("other weights are being loaded")
        self._drop_staging()
        current = self.revision, self._checkpoint, self.shelf.copies.get(WEIGHTS)
        loading = in_thread(lambda: self._load(command, upload, serving, *current), "the weights", self.wake)
        staging = self._staging = _Staging(command.update, loading)
        try:
            loaded = yield from result_of(loading)
            if self._staging is not staging:
                raise UpdateLost("another update has taken its place")
            self._try_out(loaded.weights)
        except BatonError:
            if self._staging is staging:
                self._drop_staging()
            raise
        staging.passed = True

    def decide(self, command: UpdateWeights) -> None:
        staging = self._staging
        if not (staging and staging.passed and staging.update == command.update):
            raise UpdateLost("no weights are staged")
        stamp = command.stamp or stamp_after(self.revision.stamp)
        self.shelf.check_newer(WEIGHTS, stamp)
        loaded, self._staging = staging.loading.result(), None
        self._decided, self._checkpoint = loaded.weights, loaded.checkpoint
        revision = Revision(stamp, command.version, loaded.checkpoint.content_hash, command.path)
        self.shelf.keep(WEIGHTS, revision, loaded.copy)

    def commit(self, version: int) -> Weights:
        assert self._decided and version == self.revision.version
        weights, self._decided = self._decided, None
        return weights

    def discard(self, update: str) -> None:
        self.shelf.discard(update)
        if self._staging and self._staging.update == update:
            self._drop_staging()

    def _drop_staging(self) -> None:
        def clean_up(loading: Future[_Loaded]) -> None:
            if not loading.exception():
                remove(loading.result().copy.folder)

        if self._staging:
            self._staging.loading.add_done_callback(clean_up)
            self._staging = None

    def _load(
        self,
        command: StageWeights,
        upload: Path | None,
        serving: Weights,
        revision: Revision,
        current: Checkpoint,
        current_copy: Copy | None,
    ) -> _Loaded:
        """Off the step loop."""
        folder = upload or self.shelf.new_folder()
        try:
            if upload is None:
                self._copy(Path(command.folder or "").expanduser(), folder)
            elif (folder / UPLOAD).exists() and patches.FORMAT_KEY in patches.read_metadata(folder / UPLOAD):
                if command.onto not in ("", revision.content):
                    raise UpdateLost("the engine is behind the weights that the patch is for: send all tensors")
                _patch(folder, revision, current, current_copy)
            checkpoint = self._open(folder)
            checkpoint.name = command.folder or "the upload"  # for errors, which would name the model or the copy
            if checkpoint.content_hash != command.content and command.content:
                raise Conflict("it holds other weights by now")
            weights = Weights.load(checkpoint, self._backend, self._context)
            layers = [len(each.network.cache_shape.layers) for each in (weights, serving)]
            _require_equal("the count of layers", *layers)
            for name in ("cache_shape", "vocab_size", "context"):
                _require_equal(name, getattr(weights.network, name), getattr(serving.network, name))
            return _Loaded(weights, checkpoint, Copy(folder))
        except BaseException:
            cleaned_away = not folder.exists()
            remove(folder)
            if cleaned_away:
                raise UpdateLost("the engine's temporary folder was removed during the update") from None
            raise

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
        _copy_files(source, folder, [*_matching(source, _SETTINGS), *shard_names(source)])

    def _open(self, folder: Path) -> Checkpoint:
        return self._base.with_file(folder / UPLOAD) if (folder / UPLOAD).exists() else open_checkpoint(str(folder))

    def _try_out(self, weights: Weights) -> None:
        """A diverged training run has the right shapes, and would fail every request."""
        network = weights.network
        executor = self._backend.executor(network, self._backend.cache(network.cache_shape, 1, 1), network.vocab_size)
        if not np.isfinite(executor.logits([Span([0, 1], 0, [0], 1, state=0)])).all():
            raise InvalidRequest("the new weights give logits that are NaN or infinite")


def _patch(folder: Path, revision: Revision, current: Checkpoint, current_copy: Copy | None) -> None:
    """Put the result in the patch's place, laid out as the current weights came: as an upload, or as a folder."""
    patch, result = (folder / UPLOAD).replace(folder / "patch"), folder / UPLOAD
    if current_copy:
        current_copy.restore()
        if UPLOAD not in current_copy.sizes:
            result = folder / WEIGHTS_FILE
            _copy_files(current_copy.folder, folder, _matching(current_copy.folder, ("config.json", *MODULE_FILES)))
    patches.apply_patch(patch, current.tensors, revision.version or 0, result)
    patch.unlink()


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    return [str(path.relative_to(folder)) for pattern in patterns for path in folder.glob(pattern)]


def _copy_files(source: Path, folder: Path, names: list[str]) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def _require_equal(name: str, new: object, served: object) -> None:
    if new != served:
        raise InvalidRequest(f"the new weights are of another model: {name} is {new}, and the served one has {served}")
