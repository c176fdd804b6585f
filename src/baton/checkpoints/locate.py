"""From a model's name to a path on this disk. The hub is asked only for what its cache lacks."""

import logging
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from baton.checkpoints.hub import HubFailure, Repository
from baton.checkpoints.json_files import parse, read_json
from baton.checkpoints.names import HubName, NotInRepository, choose_gguf, gguf_models, parts_of
from baton.checkpoints.tensor_names import text_model_names
from baton.request.errors import SetupError

if TYPE_CHECKING:
    from baton.checkpoints.checkpoint import Checkpoint

log = logging.getLogger(__name__)

# Raises for a model that is not worth its download. The checkpoint has its config, but no tensor can be read.
Check = Callable[["Checkpoint"], object]

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# How sentence-transformers describes what follows the encoder. These are patterns.
MODULE_FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
)
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    ADAPTER_CONFIG,
    "*.safetensors.index.json",
    *MODULE_FILES,
)
_OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt", "vocab.txt")


def locate(model: str, weights: bool, check: Check | None = None) -> Path:
    """A folder, or a GGUF file: the first, if it has parts."""
    if path := _local(model):
        return path
    name = HubName.parse(model)
    return _from_hub(name.repository, partial(_fetch_model, name.choice, weights, check))


def locate_adapter(adapter: str) -> Path:
    """The folder of a PEFT adapter, with `ADAPTER_CONFIG` and `ADAPTER_WEIGHTS` in it, from its path or hub name."""
    if not (folder := _existing(adapter)):
        return _from_hub(HubName.parse(adapter).repository, _fetch_adapter)
    _require_adapter(adapter, _files_in(folder))
    return folder


def shard_names(folder: Path) -> list[str]:
    """The files that hold the text model. One with nothing but other towers is left out."""
    named = read_json(folder / "config.json", optional=True).get("transformers_weights")
    first = _inside(folder, str(named or (INDEX if (folder / INDEX).exists() else WEIGHTS)))
    if not named and (folder / WEIGHTS).exists():
        return [WEIGHTS]
    if not first.endswith(".index.json"):
        return [first]
    shards = parse(read_json(folder / first).get("weight_map"), dict[str, str], f"weight_map of {folder / first}")
    return sorted({_inside(folder, shards[name]) for name in text_model_names(shards)})


def _inside(folder: Path, name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise SetupError(f"{folder} names a weights file outside its folder: {name!r}")
    return name


def _local(model: str) -> Path | None:
    place, _, choice = (model, "", "") if _existing(model) else model.rpartition(":")
    if not (path := _existing(place)):
        return None
    if not path.is_dir():
        if choice or not path.is_file():
            raise SetupError(f"there is no model file or folder at {model!r}")
        return path.with_name(parts_of(path.name)[0])
    files = _files_in(path)
    return path / choose_gguf(place, choice, files)[0] if _wants_gguf(choice, files) else path


def _existing(name: str) -> Path | None:
    try:
        path = Path(name).expanduser()
        return path if name and path.exists() else None
    except (OSError, RuntimeError) as error:
        raise SetupError(f"cannot read {name!r:.200}: {getattr(error, 'strerror', error)}") from None


def _files_in(folder: Path) -> list[str]:
    """GGUF parts may lie one folder down."""
    return [path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*.gguf"))]


def _wants_gguf(choice: str, files: Collection[str]) -> bool:
    is_folder = "config.json" in files and any(name.endswith((".safetensors", INDEX)) for name in files)
    return bool(choice.lower() not in ("", "latest") or (not is_folder and gguf_models(files)))


def _from_hub(name: str, fetch: Callable[[Repository], Path]) -> Path:
    repository = Repository(name)
    if not repository.commit:
        return fetch(repository)
    try:
        return fetch(repository)
    except NotInRepository as miss:
        try:
            return fetch(Repository(name, newest=True))
        except HubFailure:
            raise miss from None
    except HubFailure as failure:
        if repository.is_listed:
            raise
        repository.assume_whole()
        try:
            path = fetch(repository)
        except SetupError:
            raise failure from None
        log.warning("the hub cannot say whether the cached copy of %s is whole, so it is used as it is", name)
        return path


def _fetch_model(choice: str, weights: bool, check: Check | None, repository: Repository) -> Path:
    if choice.lower().endswith(".gguf") and repository.has_cached(parts_of(choice)):
        return repository.folder / parts_of(choice)[0]
    if not _wants_gguf(choice, repository.files):
        return _fetch_folder(repository, weights, check)
    parts = choose_gguf(repository.name, choice, repository.files)
    if not repository.has_cached(parts):
        from baton.checkpoints.gguf import check_on_hub

        check_on_hub(repository, parts, check)
    repository.download(parts)
    return repository.folder / parts[0]


def _fetch_folder(repository: Repository, weights: bool, check: Check | None) -> Path:
    files = repository.files
    patterns = _SMALL_FILES + (() if "tokenizer.json" in files else _OLDER_TOKENIZER_FILES)
    repository.download([name for name in files if any(fnmatchcase(name, pattern) for pattern in patterns)])
    shards = shard_names(repository.folder) if weights else []
    if not repository.has_cached(shards):
        from baton.checkpoints.folder import check_folder

        check_folder(repository.name, repository.folder, check)
        if lacking := [name for name in shards if name not in files]:
            has = ", ".join(name for name in files if name.endswith((".safetensors", ".bin", ".pt", ".pth", ".onnx")))
            reason = f"Baton reads safetensors and GGUF weights, and it has {has or 'none'}"
            raise NotInRepository(f"{repository.name} has no file {lacking[0]}; {reason}")
        repository.download(shards)
    return repository.folder


def _fetch_adapter(repository: Repository) -> Path:
    _require_adapter(repository.name, repository.files)
    repository.download([ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    return repository.folder


def _require_adapter(place: str, files: Collection[str]) -> None:
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if name not in files:
            raise NotInRepository(f"{place} is not the folder of a PEFT adapter in safetensors: it has no {name}")
