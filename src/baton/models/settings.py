"""Field types that the architectures' configs share."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta

from baton.backends.ops import Activation
from baton.request.errors import SetupError

Count = Annotated[int, Meta(gt=0, lt=1 << 31)]
Size = Annotated[int, Meta(ge=0, lt=1 << 31)]
Positive = Annotated[float, Meta(gt=0, lt=1e30)]
WindowTypes = list[Literal["full_attention", "sliding_attention"]]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise SetupError(f"the activation {name!r} is not supported; known: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def layer_type(listed: Sequence[str] | None, layer: int, usual: str, full_every: int) -> str:
    """As the config lists it, or else `usual`, with full attention in the last of every few layers."""
    if listed is None:
        return usual if (layer + 1) % full_every else "full_attention"
    if layer >= len(listed):
        raise SetupError(f"the config's layer_types has only {len(listed)} entries, which is fewer than its layers")
    return listed[layer]
