"""Sparse updates, written as docs/routing.md describes them."""

import numpy as np
import xxhash


def trained(arrays: dict[str, np.ndarray], seed: int, share: float = 0.01) -> dict[str, np.ndarray]:
    """With about `share` of the bfloat16 values changed in their last bits."""
    rng = np.random.default_rng(seed)
    flips = {name: (rng.random(array.shape, np.float32) < share) * np.uint16(5) for name, array in arrays.items()}
    return {name: (array.view(np.uint16) ^ flips[name]).view(array.dtype) for name, array in arrays.items()}


def sparse_patch(old: dict[str, np.ndarray], new: dict[str, np.ndarray]) -> tuple[dict, dict[str, str]]:
    """The tensors and the metadata."""
    tensors, metadata = {}, {"baton_update": "1"}
    for name, array in new.items():
        metadata[f"hash:{name}"] = xxhash.xxh3_128_hexdigest(array.tobytes())
        if len(changed := np.flatnonzero(array.view(np.uint16) != old[name].view(np.uint16))):
            tensors[f"{name}:indices"], tensors[f"{name}:values"] = changed.astype(np.uint32), array.ravel()[changed]
    return tensors, metadata
