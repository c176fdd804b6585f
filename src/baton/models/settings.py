"""Field types that the architectures' configs share."""

from typing import Annotated

from msgspec import Meta

from baton.backends.ops import Activation
from baton.request.errors import SetupError

Count = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0, lt=1e30)]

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
