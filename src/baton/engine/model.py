"""Loads an engine's model, sizes its KV pool, and names the result with a fingerprint."""

import hashlib
import json
import logging
from dataclasses import dataclass
from importlib.metadata import version as package_version

import msgspec

from baton.backends.base import PAGE_TOKENS, Backend
from baton.backends.ops import Network
from baton.checkpoints.checkpoint import Checkpoint
from baton.engine.config import EngineConfig
from baton.engine.pool import pages_for
from baton.models import load_network
from baton.request.commands import EngineInfo
from baton.request.errors import SetupError

log = logging.getLogger(__name__)

# Cached prefixes fill a pool in time, so by default it stops short of all the memory that there is.
_DEFAULT_POOL_CONTEXTS = 4
_DEFAULT_POOL_TOKENS = 65536


@dataclass(frozen=True)
class Weights:
    network: Network
    content_hash: str

    @classmethod
    def load(cls, checkpoint: Checkpoint, backend: Backend) -> "Weights":
        return cls(load_network(checkpoint, backend), checkpoint.content_hash)


def describe(
    config: EngineConfig, backend: Backend, checkpoint: Checkpoint, weights: Weights, version: int
) -> EngineInfo:
    network, files = weights.network, checkpoint.text_files
    context = config.context or network.context
    if context > network.context:
        raise SetupError(f"--context {context} is more than the {network.context} positions of {config.model}")
    kv_tokens = _pool_pages(config, backend, network.kv_shape.token_bytes, context) * PAGE_TOKENS
    if kv_tokens < context:
        log.warning("the KV pool holds %d tokens, which lowers the context from %d to that", kv_tokens, context)
    return EngineInfo(
        name=config.name,
        model=config.served_name or config.model,
        role=config.role,
        fingerprint=fingerprint(weights, version, backend, files),
        weight_version=version,
        backend=backend.description,
        context=min(context, kv_tokens),
        kv_tokens=kv_tokens,
        vocab_size=min(max(token_ids(files["tokenizer.json"]).values()) + 1, network.vocab_size),
        eos_token_ids=checkpoint.eos_ids,
        files=files,
    )


def fingerprint(weights: Weights, version: int, backend: Backend, files: dict[str, str]) -> str:
    """Covers all that decides the answer to a request. Threads, pool size and step size do not."""
    eos_ids = json.loads(files["generation_config.json"])["eos_token_id"]
    parts = [weights.content_hash, version, backend.identity, eos_ids, package_version("llguidance")]
    digest = hashlib.sha256(json.dumps(parts).encode() + files["tokenizer.json"].encode())
    return f"fp_{digest.hexdigest()[:16]}"


class _Added(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _TokenizerFile(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] = []


def token_ids(tokenizer_json: str) -> dict[str, int]:
    """Each token's id. This is all that an engine needs until a guide comes, and is quicker than a tokenizer."""
    try:
        file = msgspec.json.decode(tokenizer_json, type=_TokenizerFile)
    except msgspec.DecodeError as error:
        raise SetupError(f"tokenizer.json cannot be read: {error}") from None
    vocab = file.model.vocab
    ids = vocab if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}
    return ids | {token.content: token.id for token in file.added_tokens}


def _pool_pages(config: EngineConfig, backend: Backend, token_bytes: int, context: int) -> int:
    affordable = backend.kv_bytes_available() // config.memory_shares // token_bytes
    if config.kv_tokens is not None:
        if config.kv_tokens > affordable:
            log.warning("--kv-tokens %d may exhaust memory, which has room for %d", config.kv_tokens, affordable)
        return pages_for(config.kv_tokens)
    if affordable < PAGE_TOKENS:
        raise SetupError("no memory is left for the KV pool; try --quantize, or fewer engines")
    return min(affordable, max(_DEFAULT_POOL_CONTEXTS * context, _DEFAULT_POOL_TOKENS)) // PAGE_TOKENS
