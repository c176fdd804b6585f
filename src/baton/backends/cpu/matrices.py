"""Makes the CPU backend's matrices, by packing weights or from the weight cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from baton.backends.base import Quantize
from baton.backends.cpu import _core, weight_cache
from baton.backends.cpu.packing import pack
from baton.backends.cpu.weight_cache import Packed
from baton.checkpoints.weights import Blocks, Quantized, Weight

BITS = {"none": None, "int8": 8, "int4": 4}


@dataclass
class _Loading:
    """One model's load. The same code asks for the same checkpoint's matrices in the same order."""

    cached: list[Packed]
    packed: list[Packed] = field(default_factory=list)
    matrices: list[_core.Matrix] = field(default_factory=list)


class Matrices:
    def __init__(self, machine: _core.Machine, quantize: Quantize) -> None:
        self._machine = machine
        self._quantize = quantize
        self._loading: _Loading | None = None

    def matrix(self, parts: Sequence[Weight], bias: NDArray[Any] | None = None) -> _core.Matrix:
        return self._make(parts, None if bias is None else np.array(bias, np.float32), BITS[self._quantize], False)

    def table(self, weight: Weight, exact: bool = False) -> _core.Matrix:
        return self._make([weight], None, None if exact or self._quantize == "none" else 8, True)

    @contextmanager
    def cached(self, model: str, content_hash: str) -> Iterator[None]:
        """Around the load of a whole checkpoint, on one thread. The matrices that it makes end up mapped from disk."""
        if not weight_cache.limit_bytes():
            yield
            return
        key = weight_cache.Key(content_hash, self._quantize, _recipe())
        loading = self._loading = _Loading(weight_cache.load(self._machine, key) or [])
        try:
            yield
        finally:
            self._loading = None
        stored = None if loading.cached else weight_cache.store(self._machine, key, model, loading.packed)
        if stored and [source for source, _ in stored] == [source for source, _ in loading.packed]:
            for matrix, (_, panels) in zip(loading.matrices, stored, strict=True):
                matrix.move_to(panels)

    def _make(
        self, parts: Sequence[Weight], bias: NDArray[np.float32] | None, bits: int | None, table: bool
    ) -> _core.Matrix:
        loading = self._loading or _Loading([])
        source, at = repr(([(_kind(part), part.shape) for part in parts], bits, table)), len(loading.packed)
        if at < len(loading.cached) and loading.cached[at][0] == source:
            panels = loading.cached[at][1]
        else:
            del loading.cached[at:]  # once out of step, the order says nothing
            panels = pack(self._machine, parts, bits, table)
        loading.packed.append((source, panels))
        loading.matrices.append(matrix := _core.Matrix(panels, bias))
        return matrix


def _kind(weight: Weight) -> str | int:
    if isinstance(weight, Blocks):
        return weight.type
    return weight.bits if isinstance(weight, Quantized) else weight.dtype.name


@cache
def _recipe() -> str:
    """Covers the code between a checkpoint's bytes and its panels, so that no edit of it meets a stale entry."""
    digest = xxhash.xxh3_128(f"{_core.KERNEL_VERSION} {version('gguf')}".encode())
    package = Path(__file__).parents[2]
    sources = [path for name in ("checkpoints", "models", "backends") for path in (package / name).rglob("*.py")]
    for path in [Path(_core.__file__), *sorted(sources)]:
        digest.update(path.read_bytes())
    return digest.hexdigest()
