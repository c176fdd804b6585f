"""The models that lie in the hub's cache, whichever program put them there."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CachedFileInfo, CachedRepoInfo, CacheNotFound, HFCacheInfo, constants, scan_cache_dir

from baton.checkpoints.names import HubName, choose_gguf, gguf_models, parts_of
from baton.request.errors import SetupError


@dataclass(frozen=True)
class Download:
    name: str  # as `baton serve` takes it
    files: tuple[CachedFileInfo, ...]  # of all cached commits
    path: Path  # the GGUF file or the folder, at the commit that is served

    @property
    def size(self) -> int:
        return sum({file.blob_path: file.size_on_disk for file in self.files}.values())


def list_downloads() -> list[Download]:
    return [download for repository in _repositories(_scan()) for download in _downloads(repository)]


def find_downloads(model: str) -> list[Download]:
    """A repository's name alone stands for all that the cache has of it."""
    name = HubName.parse(model)
    for repository in _repositories(_scan()):
        if repository.repo_id.lower() == name.repository.lower():
            found = list(_downloads(repository))
            if not name.choice:
                return found
            # With the parts that an interrupted download left out, so that it can be removed too.
            files = {part for file, _ in _files(repository) for part in parts_of(file)}
            first = choose_gguf(f"the cached copy of {repository.repo_id}", name.choice, files)[0]
            return [download for download in found if download.path.as_posix().endswith(f"/{first}")]
    return []


def remove_downloads(downloads: Sequence[Download]) -> None:
    cache, doomed = _scan(), {file for download in downloads for file in download.files}
    if cache is None:
        return
    emptied = [each for each in _repositories(cache) if {file for _, file in _files(each)} <= doomed]
    names = {download.name.partition(":")[0] for download in downloads}
    try:
        cache.delete_files(*doomed).execute()
        for repository in emptied:
            if repository.repo_id in names:
                shutil.rmtree(repository.repo_path)  # with its listings and half-downloaded files
    except OSError as error:
        raise SetupError(f"cannot remove {error.filename}: {error.strerror}") from None


def _scan() -> HFCacheInfo | None:
    try:
        return scan_cache_dir(constants.HF_HUB_CACHE)
    except CacheNotFound:
        return None
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read the hub's cache: {error}") from None


def _repositories(cache: HFCacheInfo | None) -> list[CachedRepoInfo]:
    models = (each for each in (cache.repos if cache else ()) if each.repo_type == "model")
    return sorted(models, key=lambda each: each.repo_id.lower())


def _files(repository: CachedRepoInfo) -> Iterator[tuple[str, CachedFileInfo]]:
    for revision in repository.revisions:
        for file in revision.files:
            yield file.file_path.relative_to(revision.snapshot_path).as_posix(), file


def _downloads(repository: CachedRepoInfo) -> Iterator[Download]:
    served = next((each for each in repository.revisions if "main" in each.refs), None)
    folder = served.snapshot_path if served else repository.repo_path
    rest = list(_files(repository))
    tagged = []
    for tag, first in gguf_models(name for name, _ in rest).items():
        parts = set(parts_of(first))
        tagged.append(
            Download(f"{repository.repo_id}:{tag}", tuple(f for name, f in rest if name in parts), folder / first)
        )
        rest = [(name, file) for name, file in rest if name not in parts]
    if rest or not tagged:
        yield Download(repository.repo_id, tuple(file for _, file in rest), folder)
    yield from tagged
