"""Names all that decides the answer to a request. The processor, threads, pool size, step size and drafts do not."""

import hashlib
import json
from importlib.metadata import version as package_version

import numpy as np

from baton.backends.network import Network
from baton.models import source_hash


def fingerprint(content_hash: str, version: int, network: Network, identity: str, files: dict[str, str]) -> str:
    eos_ids = json.loads(files["generation_config.json"])["eos_token_id"]
    parts = [content_hash, version, identity, eos_ids, package_version("llguidance"), source_hash()]
    digest = hashlib.sha256(json.dumps(parts).encode() + files["tokenizer.json"].encode())
    # The program too, since a setting such as the context can choose RoPE's frequencies.
    for operation in network.program:
        for value in (type(operation).__name__, *vars(operation).values()):
            if isinstance(value, np.ndarray):
                digest.update(value.astype("<f4").tobytes())
            elif isinstance(value, str | int | float):
                digest.update(repr(value).encode())
    return _named(digest.hexdigest())


def with_adapter(base: str, adapter_hash: str, version: int) -> str:
    return _named(hashlib.sha256(json.dumps([base, adapter_hash, version]).encode()).hexdigest())


def _named(digest: str) -> str:
    return f"fp_{digest[:16]}"
