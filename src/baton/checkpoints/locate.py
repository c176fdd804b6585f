"""From a model's name to a path on this disk. The hub is asked only for what its cache lacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from baton.checkpoints.json_files import parse, read_json
from baton.request.errors import SetupError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_REQUIRED = ["config.json", "tokenizer.json", "tokenizer_config.json"]
_OPTIONAL = [
    "generation_config.json",
    "quantize_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    INDEX,
]


def locate(model: str, weights: bool) -> Path:
    """A folder, or a GGUF file."""
    path = Path(model).expanduser()
    if model and path.exists():
        if path.is_file() and path.suffix.lower() != ".gguf":
            raise SetupError(f"{model} is not a .gguf file; for a safetensors model, name its folder")
        return path
    repo, _, file = model.partition(":")
    if not repo or repo.startswith((".", "/", "~")) or repo.count("/") > 1 or repo.lower().endswith(".gguf"):
        raise SetupError(f"there is no model file or folder at {model!r}")
    if file and not file.lower().endswith(".gguf"):
        raise SetupError(f"{model!r}: what follows the colon must name a .gguf file of that repository")
    cached = _cached_snapshot(repo)
    if cached and ((cached / file).is_file() if file else not _missing(cached, weights)):
        return cached / file
    with _hub_errors(model):
        return _download(repo, file) if file else _download_snapshot(repo, weights)


def shard_names(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    shards = parse(read_json(folder / INDEX).get("weight_map"), dict[str, str], f"weight_map of {folder / INDEX}")
    for name in shards.values():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise SetupError(f"{folder / INDEX} names a shard outside its folder: {name!r}")
    return sorted(set(shards.values()))


def _cached_snapshot(repo: str) -> Path | None:
    """Follows the cache's documented layout, since importing the library's own look-up slows every start."""
    from huggingface_hub.constants import HF_HUB_CACHE

    home = Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    try:
        return home / "snapshots" / (home / "refs/main").read_text().strip()
    except (OSError, ValueError):
        return None


def _missing(folder: Path, weights: bool) -> list[str]:
    return [name for name in _REQUIRED + (shard_names(folder) if weights else []) if not (folder / name).exists()]


def _download_snapshot(repo: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(repo, allow_patterns=_REQUIRED + _OPTIONAL))
    if not (folder / "config.json").exists():
        raise SetupError(f"{repo} has no config.json; to serve a GGUF file of it, write {repo}:FILE.gguf")
    for name in _missing(folder, weights):
        if name not in _REQUIRED:
            _download(repo, name, revision=folder.name)
    return folder


def _download(repo: str, file: str, revision: str | None = None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repo, file, revision=revision))
    except errors.EntryNotFoundError as error:
        if isinstance(error, errors.LocalEntryNotFoundError):
            raise
        raise SetupError(f"{repo} has no file {file}; Baton reads safetensors and GGUF weights") from None


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except SetupError:
        raise
    except errors.GatedRepoError:
        raise SetupError(f"{model} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(f"unknown model {model!r}: it is no local path, and the hub has no such model") from None
    except Exception as error:  # which HTTP library's errors get through depends on huggingface_hub's version
        cause = error.__cause__ or error
        reason = " ".join(str(cause).split())[:200] or type(cause).__name__
        raise SetupError(f"model {model!r} is not on this disk and could not be downloaded: {reason}") from None
