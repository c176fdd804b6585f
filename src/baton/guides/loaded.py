"""The tokenizers that this process has loaded for `Guide`, so that a guide that arrives finds its own by hash."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from baton.guides.cache import GuideCache
from baton.guides.vocabulary import Vocabulary
from baton.request.errors import InvalidRequest
from baton.text.tokenizer import Tokenizer

_BY_HASH: dict[str, GuideCache] = {}


def name_of(tokenizer: Any) -> str:
    """What another process on this machine could load it by."""
    if isinstance(tokenizer, str | os.PathLike):
        return str(Path(tokenizer).resolve()) if Path(tokenizer).exists() else os.fspath(tokenizer)
    return str(getattr(tokenizer, "name_or_path", ""))


def cache_for(tokenizer: Any) -> GuideCache:
    """`tokenizer` is a hub name, a folder, a GGUF file, or a fast tokenizer of `transformers`."""
    if isinstance(tokenizer, str | os.PathLike):
        name = name_of(tokenizer)
        return _load(name, _last_change(Path(name)))
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(f"tokenizer must be a name, a path or a fast tokenizer, not {type(tokenizer).__name__}")
    return _convert(tokenizer, len(tokenizer), tokenizer.eos_token_id)


def cache_from_packed(vocabulary_hash: str, packed: bytes) -> GuideCache:
    return _matching(_BY_HASH.get(vocabulary_hash) or _remember(Vocabulary.unpack(packed)), vocabulary_hash)


def cache_from_hash(vocabulary_hash: str, name: str) -> GuideCache:
    """The name came over a socket, so it is looked for on this disk only, and never downloaded."""
    if vocabulary_hash in _BY_HASH:
        return _BY_HASH[vocabulary_hash]
    if not _is_on_disk(name):
        raise InvalidRequest(f"the guide's tokenizer {name!r:.200} is not here: pass it to guide.require_tokenizer()")
    return _matching(cache_for(name), vocabulary_hash)


def cache_matching(tokenizer: Any, vocabulary_hash: str) -> GuideCache:
    return _matching(cache_for(tokenizer), vocabulary_hash)


def _matching(cache: GuideCache, vocabulary_hash: str) -> GuideCache:
    if cache.vocabulary.hash != vocabulary_hash:
        hashes = f"{vocabulary_hash:.12}, not {cache.vocabulary.hash:.12}"
        raise InvalidRequest(f"the guide was made for another tokenizer (vocabulary {hashes})")
    return cache


def _remember(vocabulary: Vocabulary) -> GuideCache:
    return _BY_HASH.setdefault(vocabulary.hash, GuideCache(vocabulary))


@lru_cache(maxsize=64)
def _load(name: str, last_change: int) -> GuideCache:
    tokenizer = Tokenizer.load(name)
    return _remember(Vocabulary.of(tokenizer, tokenizer.eos_ids, force_tokens=False))


@lru_cache(maxsize=8)
def _convert(theirs: Any, size: int, eos_id: int | None) -> GuideCache:
    """`size` is part of the key because tokens can be added to a tokenizer."""
    tokenizer = Tokenizer({"tokenizer.json": theirs.backend_tokenizer.to_str()})
    return _remember(Vocabulary.of(tokenizer, [] if eos_id is None else [eos_id], force_tokens=False))


def _last_change(path: Path) -> int:
    file = path / "tokenizer.json" if path.is_dir() else path
    return file.stat().st_mtime_ns if file.exists() else 0


def _is_on_disk(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    repo, _, gguf = name.partition(":")
    needed = [gguf] if gguf else ["config.json", "tokenizer.json", "tokenizer_config.json"]
    try:
        if Path(name).is_absolute():
            return Path(name).exists()
        return all(isinstance(try_to_load_from_cache(repo, file), str) for file in needed)
    except (ValueError, OSError):
        return False
