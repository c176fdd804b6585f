"""Turns a checkpoint's tensors into operations, by their names in transformers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from baton.backends.network import Loader
from baton.backends.ops import Floats, Linear, Matrix, Norm, Operation, Scale
from baton.checkpoints.checkpoint import Checkpoint
from baton.request.errors import SetupError


@dataclass(frozen=True)
class Builder:
    """A name is a module's, without ".weight" or ".bias"."""

    checkpoint: Checkpoint
    loader: Loader
    context: int | None = None  # that the user asked for. It matters only where RoPE depends on it

    def vector(self, name: str, size: int) -> Floats:
        return self.checkpoint.vector(f"{name}.weight", size)

    def table(self, name: str, rows: int, columns: int, exact: bool = False) -> Matrix:
        return self.loader.table(self.checkpoint.weight(f"{name}.weight", rows, columns), exact)

    def taps(self, name: str, channels: int, count: int) -> Floats:
        """A convolution of each channel by itself, as `Convolve` takes it."""
        if count < 2:
            raise SetupError(f"{self.checkpoint.name}: {name} needs two taps or more")
        return np.asarray(self.checkpoint.weight(f"{name}.weight", channels, 1, count), np.float32)[:, 0].T.copy()

    def exact_linear(self, x: Operation, name: str, rows: int) -> Linear:
        """A small layer that steers much, such as a router. It is never quantized."""
        return Linear(x, self.table(name, rows, x.width, exact=True), None, ((name, rows),))

    def rms_norm(self, x: Operation, name: str, epsilon: float) -> Norm:
        return Norm(x, self.vector(name, x.width), epsilon)

    def layer_norm(self, x: Operation, name: str, epsilon: float) -> Norm:
        return Norm(x, self.vector(name, x.width), epsilon, self.checkpoint.vector(f"{name}.bias", x.width))

    def linear(
        self,
        x: Operation,
        name: str,
        rows: int,
        bias: bool = False,
        residual: Operation | None = None,
        transposed: bool = False,
    ) -> Linear:
        return self.fused(x, [(name, rows)], bias, residual, transposed)

    def fused(
        self,
        x: Operation,
        parts: Sequence[tuple[str, int]],
        bias: bool = False,
        residual: Operation | None = None,
        transposed: bool = False,
    ) -> Linear:
        """Several layers that read `x`, each a name and a row count, as one matrix."""
        weights = [
            self.checkpoint.weight(f"{name}.weight", rows, x.width, transposed=transposed) for name, rows in parts
        ]
        biases = [self.checkpoint.vector(f"{name}.bias", rows) for name, rows in parts if bias]
        return Linear(x, self.loader.matrix(weights, np.concatenate(biases) if bias else None), residual, tuple(parts))


def scaled(x: Operation, factor: float) -> Operation:
    return x if factor == 1 else Scale(x, np.array([factor], np.float32))
