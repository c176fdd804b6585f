"""What a model's name means, and which of a repository's GGUF files a tag such as Q4_K_M stands for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from baton.request.errors import SetupError

DEFAULT_TAG = "Q4_K_M"

_ADDRESS = re.compile(r"(https?://)?(www\.)?(hf\.co|huggingface\.co)/", re.IGNORECASE)
_LINK_TO_FILE = re.compile(r"([^/]+/[^/]+)(?:/tree/main|/(?:blob|resolve)/main/([^?]+).*)")
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?F16|F32|FP16|[A-Z]{2}FP4)\w*", re.IGNORECASE)
# GGUF files that lie beside a model and are none: image encoders, calibration data and draft layers.
_COMPANION = re.compile(r"mmproj|(^|/)(imatrix[^/]*|mtp-[^/]*)$|imatrix\.gguf$", re.IGNORECASE)


class NotInRepository(SetupError):
    """A later commit of the repository may have it."""


@dataclass(frozen=True)
class HubName:
    repository: str
    choice: str  # a tag, a GGUF file's name, "latest" or "" for the default

    @classmethod
    def parse(cls, model: str) -> "HubName":
        name = model.strip()
        if address := _ADDRESS.match(name):
            name = name[address.end() :].rstrip("/")
            if link := _LINK_TO_FILE.fullmatch(name):
                name = f"{link[1]}:{link[2] or ''}"
        repository, _, choice = name.partition(":")
        is_path = repository.startswith((".", "/", "~")) or repository.count("/") > 1
        if not repository or is_path or (repository.lower().endswith(".gguf") and not (address or choice)):
            raise SetupError(f"there is no model file or folder at {model!r}")
        if re.search(r"\.(?!gguf$)[a-z]+$", choice.lower()):
            raise SetupError(f"{model!r}: what follows the colon must be a tag such as {DEFAULT_TAG}, or a .gguf file")
        return cls(repository, choice)

    @classmethod
    def could_be(cls, model: str) -> bool:
        try:
            return bool(cls.parse(model))
        except SetupError:
            return False


def parts_of(file: str) -> list[str]:
    """All the files of a split GGUF model, given any of them. Another file is its own only part."""
    if not (part := _PART.fullmatch(file)) or not int(part[3]):
        return [file]
    return [f"{part[1]}-{number:05}-of-{part[3]}{part[4]}" for number in range(1, int(part[3]) + 1)]


def gguf_models(files: Iterable[str]) -> dict[str, str]:
    """Each model's first file, by what one would write after the colon: its tag, or else the file's name."""
    firsts: dict[str, str] = {}
    for file in sorted(files, key=lambda file: (len(file), file)):  # a whole file wins over the same model in parts
        if file.lower().endswith(".gguf") and not _COMPANION.search(file):
            firsts.setdefault(_stem(file), parts_of(file)[0])
    tags = [_tag(stem) for stem in firsts]
    pairs = zip(tags, firsts.values(), strict=True)
    return dict(sorted((tag if tag and tags.count(tag) == 1 else file, file) for tag, file in pairs))


def choose_gguf(place: str, choice: str, files: Iterable[str]) -> list[str]:
    """The parts of the model that `choice` names among the `files` of a repository or a folder."""
    files, choice = list(files), "" if choice.lower() == "latest" else choice  # Ollama's word for the default
    models, wanted = gguf_models(files), (choice or DEFAULT_TAG).lower()
    if wanted.endswith(".gguf"):
        found = [file for file in files if file == choice] or [file for file in files if file.lower() == wanted]
    else:
        inside = re.compile(rf"(^|[-._/]){re.escape(wanted)}($|[-./])")
        found = [file for file in models.values() if _tag(_stem(file)).lower() == wanted]
        found = found or [file for file in models.values() if inside.search(_stem(file).lower())]
    if not choice and len(models) == 1:
        found = list(models.values())
    if len(found) > 1:
        raise SetupError(f"{place} has several files for {wanted.upper()}; put one after a colon: {', '.join(found)}")
    if not found:
        missing = f"file {choice}" if "." in choice else f"{wanted.upper()} file"
        has = f"put one of these after a colon: {', '.join(models)}" if models else "it has no GGUF model at all"
        raise NotInRepository(f"{place} has no {missing}; {has}")
    parts = parts_of(found[0])
    if lacking := sorted(set(parts) - set(files)):
        raise NotInRepository(f"{place} lacks {lacking[0]}, which is one of {len(parts)} parts")
    return parts


def _stem(file: str) -> str:
    return part[1] if (part := _PART.fullmatch(file)) else file[: -len(".gguf")]


def _tag(stem: str) -> str:
    return str(["", *_TAG.findall(stem)][-1].upper())
