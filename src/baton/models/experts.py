"""A mixture's router and matrices, in each of the layouts that checkpoints have for them."""

from collections.abc import Sequence

from baton.backends.ops import Linear, Matrix, Operation
from baton.checkpoints.weights import Weight
from baton.models.builder import Builder
from baton.request.errors import SetupError

_MOST_CHOSEN = 256


def router(build: Builder, x: Operation, name: str, experts: int, chosen: int) -> Linear:
    if chosen > min(experts, _MOST_CHOSEN):
        raise SetupError(f"{build.checkpoint.name}: a token cannot choose {chosen} of {experts} experts")
    return build.exact_linear(x, name, experts)


def expert_matrices(
    build: Builder, name: str, count: int, width: int, inner: int, names: Sequence[str]
) -> tuple[list[Matrix], list[Matrix]]:
    """Each expert's [gate | up], and its down. `names` are those three, where each expert has tensors of its own."""
    checkpoint, loader = build.checkpoint, build.loader
    if f"{name}.down_proj" in checkpoint:  # stacked, as in a state_dict and in GGUF
        if f"{name}.gate_proj" in checkpoint:
            stacks = [checkpoint.experts(f"{name}.{part}_proj", count, inner, width) for part in ("gate", "up")]
        else:
            stacks = [checkpoint.experts(f"{name}.gate_up_proj", count, 2 * inner, width)]
        gate_up = [loader.matrix(parts) for parts in zip(*stacks, strict=True)]
        return gate_up, [loader.matrix([each]) for each in checkpoint.experts(f"{name}.down_proj", count, width, inner)]

    def matrix(expert: int, parts: Sequence[str], rows: int, columns: int) -> Matrix:
        weights: list[Weight] = [checkpoint.weight(f"{name}.{expert}.{part}.weight", rows, columns) for part in parts]
        return loader.matrix(weights)

    gate_up = [matrix(expert, names[:2], inner, width) for expert in range(count)]
    return gate_up, [matrix(expert, names[2:], width, inner) for expert in range(count)]
