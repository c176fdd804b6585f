"""A LoRA adapter as PEFT saves it: for some linear layers, the output gains scale * B(A(x))."""

import json
import math
import re
from collections import defaultdict
from typing import Annotated, Any, NamedTuple

import numpy as np
import xxhash
from msgspec import Meta, Struct

from baton.backends.network import Adapter, Loader, LowRank, Network
from baton.backends.ops import Linear
from baton.checkpoints.json_files import parse, read_json
from baton.checkpoints.locate import locate_adapter
from baton.checkpoints.safetensors_file import list_tensors
from baton.checkpoints.stored import FLOATS, Stored
from baton.request.errors import InvalidRequest

MAX_RANK = 1024

_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])(?:\.[^.]+)?\.weight")
_WRAPPERS = re.compile(r"^(?:model|transformer|language_model|bert|roberta)\.")

# Settings that change what an adapter computes. Each is refused unless it is empty or off.
_NOT_IMPLEMENTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)
# The others, such as PiSSA and Astra, rewrite the base's weights, and no tensor of the adapter shows that.
_KEEPING_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


class _AdapterSettings(Struct):
    peft_type: str = "LORA"
    r: Annotated[int, Meta(gt=0)] = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    bias: str = "none"
    init_lora_weights: bool | str = True
    alpha_pattern: dict[str, float] | None = None


class LoadedAdapter(NamedTuple):
    weights: Adapter
    content_hash: str  # of the matrices and scales as they are used, so not of paths or of training's settings


def load_adapter(source: str, network: Network, loader: Loader) -> LoadedAdapter:
    """`source` is a folder or a hub name."""
    folder = locate_adapter(source)
    settings = _settings(source, read_json(folder / "adapter_config.json"))
    layers = _linear_layers(network)
    weights, digest = defaultdict[int, list[LowRank]](list), xxhash.xxh3_128()
    for module, sides in sorted(_pairs(source, list_tensors(folder / "adapter_model.safetensors")).items()):
        if _plain(module) not in layers:
            raise InvalidRequest(f"the adapter {source} changes {module}, which is not among the layers that take one")
        place, first_row, rows, columns = layers[_plain(module)]
        rank = sides["A"].shape[0] if sides["A"].shape else 0
        if (sides["A"].shape, sides["B"].shape) != ((rank, columns), (rows, rank)):
            found = f"{list(sides['A'].shape)} and {list(sides['B'].shape)}"
            raise InvalidRequest(f"{source} is for another model: {module} is {[rows, columns]}, and it has {found}")
        if not 0 < rank <= MAX_RANK:
            raise InvalidRequest(f"the adapter {source} has rank {rank}, and the limit is {MAX_RANK}")
        down, up = (_floats(source, module, sides[side]) for side in "AB")
        up = up * np.float32(_scale(settings, module, rank))
        weights[place].append(LowRank(first_row, loader.table(down, exact=True), loader.table(up, exact=True)))
        digest.update(json.dumps([_plain(module), rank]).encode() + down.tobytes() + up.tobytes())
    ordered = {place: sorted(parts, key=lambda part: part.first_row) for place, parts in weights.items()}
    return LoadedAdapter(ordered, digest.hexdigest())


def _settings(source: str, config: dict[str, Any]) -> _AdapterSettings:
    given = {name: value for name, value in config.items() if value is not None}
    settings = parse(given, _AdapterSettings, f"adapter_config.json of {source}")
    refused = [name for name in _NOT_IMPLEMENTED if config.get(name)]
    if settings.peft_type.upper() != "LORA":
        refused.append(f"peft_type {settings.peft_type}")
    if settings.bias != "none":
        refused.append(f"bias {settings.bias!r}")
    if str(settings.init_lora_weights).lower() not in _KEEPING_THE_BASE:
        refused.append(f"init_lora_weights {settings.init_lora_weights!r}, which may also change the base's weights")
    if refused:
        raise InvalidRequest(f"the adapter {source} uses what Baton does not implement: {', '.join(refused)}")
    return settings


def _pairs(source: str, tensors: dict[str, Stored]) -> dict[str, dict[str, Stored]]:
    pairs = defaultdict[str, dict[str, Stored]](dict)
    for name, stored in tensors.items():
        if not (match := _TENSOR.fullmatch(name)):
            raise InvalidRequest(f"the adapter {source} has {name[:200]}; only lora_A and lora_B are implemented")
        pairs[match["module"]][match["side"]] = stored
    if lone := [module for module, sides in pairs.items() if len(sides) < 2]:
        raise InvalidRequest(f"the adapter {source} has only one of lora_A and lora_B for {lone[0]}")
    if not pairs:
        raise InvalidRequest(f"the adapter {source} has no tensors")
    return pairs


def _linear_layers(network: Network) -> dict[str, tuple[int, int, int, int]]:
    """Each layer's place in the program, its first row there, and its shape."""
    layers = {}
    for place, operation in enumerate(network.program):
        if isinstance(operation, Linear):
            first_row = 0
            for name, rows in operation.parts:
                layers[_plain(name)] = place, first_row, rows, operation.x.width
                first_row += rows
    return layers


def _plain(module: str) -> str:
    """A layer is named alike whichever of transformers' classes was wrapped around it."""
    while (shorter := _WRAPPERS.sub("", module)) != module:
        module = shorter
    return module


def _scale(settings: _AdapterSettings, module: str, rank: int) -> float:
    try:
        patterns = (settings.alpha_pattern or {}).items()
        alpha = next(
            (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), settings.lora_alpha
        )
    except re.error as error:
        raise InvalidRequest(f"alpha_pattern has a key that is no regular expression: {error}") from None
    return alpha / (math.sqrt(rank) if settings.use_rslora else rank)


def _floats(source: str, module: str, stored: Stored) -> np.ndarray:
    (values,) = stored.raw()
    if values.dtype not in FLOATS or not np.isfinite(floats := values.astype(np.float32)).all():
        raise InvalidRequest(f"the adapter {source} has values for {module} that are not finite floats")
    return floats
