"""One commit of a repository on the Hugging Face hub, and its copy in the hub's usual cache.

The cache is read by its documented layout, because importing the library's client would slow every start.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from baton.checkpoints.files import write_atomically
from baton.checkpoints.names import NotInRepository
from baton.request.errors import SetupError

log = logging.getLogger(__name__)

# The library keeps a commit's listing in the first folder when it downloads a whole repository. Ours go in the second.
_LISTINGS = ("trees", "baton-listings")
_LISTING_VERSION = 1
_TIMEOUT_SECONDS = 15
_WORTH_A_LINE = 50_000_000


class HubFailure(SetupError):
    """The hub could not be reached, or would not answer."""


class _HubFile(msgspec.Struct):
    size: int


class _Listing(msgspec.Struct):
    format_version: int
    files: dict[str, _HubFile]


class Repository:
    def __init__(self, name: str, newest: bool = False) -> None:
        """It stays at the commit that the cache has, if any, unless the `newest` is asked for."""
        from huggingface_hub.constants import HF_HUB_CACHE

        self.name = name
        self._home = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        self._sizes: dict[str, int] | None = None
        self.commit = "" if newest else self._cached_commit()

    @property
    def folder(self) -> Path:
        return self._home / "snapshots" / self.commit

    @property
    def files(self) -> dict[str, int]:
        """Every file's size, by name. Only this tells a whole copy from one that another program left half filled."""
        if self._sizes is None:
            self._sizes = self._cached_listing() or self._ask_for_listing()
        return self._sizes

    @property
    def is_listed(self) -> bool:
        return self._sizes is not None

    def has_cached(self, names: Sequence[str]) -> bool:
        return bool(self.commit) and all((self.folder / name).is_file() for name in names)

    def assume_whole(self) -> None:
        found = [path for path in self.folder.rglob("*") if path.is_file()]
        self._sizes = {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in found}

    def download(self, names: Sequence[str]) -> None:
        """Only what the cache lacks."""
        missing = [name for name in names if not self.has_cached([name])]
        if missing:
            from huggingface_hub import hf_hub_download

            from baton.checkpoints.progress import Progress, size_text

            if (size := sum(self.files[name] for name in missing)) > _WORTH_A_LINE:
                log.info("downloading %s of %s", size_text(size), self.name)
            with self._errors():
                for name in missing:
                    hf_hub_download(self.name, name, revision=self.commit, tqdm_class=Progress)
        if self.commit != self._cached_commit():
            with suppress(OSError):
                write_atomically(self._home / "refs/main", self.commit.encode())

    def read_start(self, name: str, size: int) -> bytes:
        """A file's first bytes, without the rest."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        data, headers = bytearray(), build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
        url = hf_hub_url(self.name, name, revision=self.commit)
        with (
            self._errors(),
            get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as reply,
        ):
            hf_raise_for_status(reply)
            for piece in reply.iter_bytes():
                data += piece
                if len(data) >= size:  # a mirror may ignore the range
                    break
        return bytes(data[:size])

    def _cached_commit(self) -> str:
        try:
            return (self._home / "refs/main").read_text().strip()
        except (OSError, ValueError):
            return ""

    def _cached_listing(self) -> dict[str, int] | None:
        for folder in _LISTINGS:
            with suppress(OSError, ValueError):
                listing = msgspec.json.decode((self._home / folder / f"{self.commit}.json").read_bytes(), type=_Listing)
                if listing.format_version == _LISTING_VERSION:
                    return {name: file.size for name, file in listing.files.items()}
        return None

    def _ask_for_listing(self) -> dict[str, int]:
        from huggingface_hub import HfApi, RepoFile

        with self._errors():
            api = HfApi()
            # Of the two calls only this one takes a time limit, so it is made even if the commit is known.
            newest = str(api.model_info(self.name, revision="main", timeout=_TIMEOUT_SECONDS).sha)
            if not newest.isalnum():
                raise ValueError(f"the hub calls its commit {newest!r}")
            commit = self.commit or newest
            revision = "main" if commit == newest else commit  # some mirrors list only branches
            tree = api.list_repo_tree(self.name, revision=revision, recursive=True)
            files = {entry.path: _HubFile(entry.size or 0) for entry in tree if isinstance(entry, RepoFile)}
        self.commit = commit
        with suppress(OSError):  # a read-only cache costs a question at each start
            listing = msgspec.json.encode(_Listing(_LISTING_VERSION, files))
            (self._home / "snapshots").mkdir(parents=True, exist_ok=True)  # the library takes its absence for damage
            write_atomically(self._home / _LISTINGS[-1] / f"{commit}.json", listing)
        return {name: file.size for name, file in files.items()}

    @contextmanager
    def _errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            raise HubFailure(f"{self.name} is gated: accept its terms on the hub and set HF_TOKEN") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            reason = "it is no local path, and the hub has no such model (a private one needs HF_TOKEN)"
            raise HubFailure(f"unknown model {self.name!r}: {reason}") from None
        except (errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError):
            raise NotInRepository(f"the hub no longer has the files of {self.name} at {self.commit}") from None
        except Exception as error:  # which HTTP library's errors get through depends on huggingface_hub's version
            cause = error.__cause__ or error
            reason = " ".join(str(cause).split())[:200] or type(cause).__name__
            raise HubFailure(
                f"model {self.name!r} is not whole on this disk and could not be downloaded: {reason}"
            ) from None
