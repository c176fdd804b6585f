"""How many pages and states an engine's cache gets."""

import logging
from typing import NamedTuple

from baton.backends.base import Backend, GpuBackend
from baton.backends.layer_cache import PAGE_TOKENS, CacheShape
from baton.engine.config import EngineConfig
from baton.engine.pool import pages_for
from baton.engine.states import MOST_SAVED
from baton.request.errors import OutOfMemory

log = logging.getLogger(__name__)

# Cached prefixes fill a pool in time, so by default a CPU's stops short of all the memory that there is.
_DEFAULT_POOL_CONTEXTS = 4
_DEFAULT_POOL_TOKENS = 65536
_GPU_POOL_TOKENS = 1 << 22  # a small model could afford more pages than the pool's audit should walk through


class CacheSize(NamedTuple):
    pages: int
    states: int


def cache_size(config: EngineConfig, backend: Backend, shape: CacheShape, context: int) -> CacheSize:
    """States get up to half of the memory: one for each running sequence and its draft, and some that are saved."""
    memory, states = backend.kv_bytes_available() // config.memory_shares, 0
    if state_bytes := shape.state_bytes(backend.step_tokens):
        states = config.states or min(max(memory // 2 // state_bytes, 1), 2 * config.max_running + MOST_SAVED)
        memory -= states * state_bytes
    affordable = memory // max(shape.token_bytes, 1)
    if config.kv_tokens is not None:
        if config.kv_tokens > affordable:
            log.warning(
                "--kv-tokens %d may exhaust memory, which has room for %d", config.kv_tokens, max(affordable, 0)
            )
        return CacheSize(pages_for(config.kv_tokens), states)
    if affordable < PAGE_TOKENS:
        raise OutOfMemory("no memory is left for the KV pool; try --quantize, or fewer engines")
    wanted = max(_DEFAULT_POOL_CONTEXTS * context, _DEFAULT_POOL_TOKENS)
    if isinstance(backend, GpuBackend) and backend.on_gpu:
        wanted = max(wanted, min(config.max_running * context, _GPU_POOL_TOKENS))
        # An update loads new weights beside the old. They get their room unless that leaves too small a pool.
        beside_update = (memory - backend.weight_bytes()) // max(shape.token_bytes, 1)
        if beside_update >= max(min(context, _DEFAULT_POOL_TOKENS), PAGE_TOKENS):
            affordable = beside_update
        else:
            log.info("the GPU has no room for a weight update beside the KV pool")
    return CacheSize(min(affordable, wanted) // PAGE_TOKENS, states)
