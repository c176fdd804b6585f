"""Loads an engine's model, and describes it to front ends."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass

import msgspec

from baton.backends.base import Backend, GpuBackend
from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.network import Network
from baton.checkpoints.checkpoint import Checkpoint
from baton.engine.config import EngineConfig
from baton.engine.fingerprint import fingerprint
from baton.engine.sizing import CacheSize, cache_size
from baton.models import load_network
from baton.request.commands import EngineInfo
from baton.request.errors import SetupError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    network: Network
    content_hash: str

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, backend: Backend, context: int | None = None, *, cached: bool = False
    ) -> "Weights":
        """`cached` is for the model that an engine starts with. A trainer's updates would only fill the cache."""
        with backend.caching(checkpoint) if cached else nullcontext():
            return cls(load_network(checkpoint, backend, context), checkpoint.content_hash)


def describe(
    config: EngineConfig, backend: Backend, checkpoint: Checkpoint, weights: Weights, version: int
) -> tuple[EngineInfo, CacheSize]:
    network, files = weights.network, checkpoint.text_files
    context = config.context or network.context
    if context > network.context:
        raise SetupError(f"--context {context} is more than the {network.context} positions of {config.model}")
    exact = _is_exact(backend, network)
    size = cache_size(config, backend, network.cache_shape, context)
    kv_tokens = size.pages * PAGE_TOKENS
    if kv_tokens < context:
        log.warning("the KV pool holds %d tokens, which lowers the context from %d to that", kv_tokens, context)
    info = EngineInfo(
        name=config.name,
        model=config.served_name or config.model,
        role=config.role,
        fingerprint=fingerprint(weights.content_hash, version, network, backend.identity, files),
        weight_version=version,
        backend=backend.description,
        context=min(context, kv_tokens),
        kv_tokens=kv_tokens,
        vocab_size=min(max(token_ids(files["tokenizer.json"]).values()) + 1, network.vocab_size),
        eos_token_ids=checkpoint.eos_ids,
        files=files,
        weights=backend.describe_weights(checkpoint),
        task=network.task,
        exact=exact,
    )
    return info, size


def _is_exact(backend: Backend, network: Network) -> bool:
    """Equal bits on a GPU rest on its tensor cores and on Triton's compiler, so they are tried at each start."""
    if not (isinstance(backend, GpuBackend) and backend.on_gpu):
        return True
    if cases := backend.self_check(network):
        log.warning("answers are not exact on this card (%s): bits differ %s", backend.description, ", ".join(cases))
    else:
        log.info("the self-check passed: a row has the same bits alone and in batches")
    return not cases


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
