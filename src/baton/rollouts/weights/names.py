"""From the names in a trainer's `state_dict` to those of the served checkpoint."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from msgspec import Struct

from baton.request.errors import InvalidRequest
from baton.rollouts.weights.upload import dtype_of, raw_bytes

# torch.compile, FSDP and activation checkpointing can wrap any layer; DDP and PEFT wrap the whole model.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_DDP = re.compile(r"^(module\.)+")
_PEFT = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save\.[^.]+)\.")
_ROOTS = ("", "transformer.", "model.")  # some checkpoints were saved without their head, and so without its root
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".inv_freq")  # that the engines compute
_HEAD, _EMBEDDINGS = "lm_head.weight", ("embed_tokens.weight", "wte.weight")


class ServedTensor(Struct):
    dtype: str
    shape: list[int]


def unwrapped(name: str) -> str:
    """Without what torch's wrappers have added."""
    return _DDP.sub("", _WRAPPERS.sub("", name))


def match_weights(weights: Mapping[str, Any], served: Mapping[str, ServedTensor], partial: bool) -> dict[str, Any]:
    """The tensors by their served names. `served` is empty if the engines cannot tell them, as for a GGUF file."""
    tensors: dict[str, Any] = {}
    for given, tensor in weights.items():
        dtype_of(given, tensor)
        if (name := _base_name(given, tensor)) is None:
            continue
        spellings = [name, *(root + name.removeprefix(other) for root in _ROOTS for other in _ROOTS)]
        name = next((spelling for spelling in spellings if spelling in served), name)
        if name in tensors:
            raise InvalidRequest(f"{given!r} is a second tensor for the weight {name!r}", "weights")
        if name in served and list(tensor.shape) != served[name].shape:
            shapes = f"has the shape {list(tensor.shape)}, and the served one {served[name].shape}"
            raise InvalidRequest(f"weight {given!r} {shapes}", "weights")
        tensors[name] = tensor
    if _HEAD in tensors and _HEAD not in served:
        _drop_tied_head(tensors, served)
    if not tensors:
        raise InvalidRequest("there are no weights to send", "weights")
    unknown = [name for name in tensors if name not in served] if served else []
    if partial and unknown:
        raise InvalidRequest(f"the served model has no weight {_some(unknown)}", "weights")
    if not partial and (missing := [name for name in served if name not in tensors]):
        hint = f"they have the unknown {_some(unknown)}" if unknown else "pass partial=True to keep the served ones"
        raise InvalidRequest(f"the weights lack {_some(missing)}; {hint}", "weights")
    # A value head or a vision tower stays behind. One more layer, or a bias, means that this is another model.
    parts = {_part(name) for name in served}
    if foreign := [name for name in unknown if _part(name) in parts and not name.endswith(_BUFFERS)]:
        raise InvalidRequest(f"the served model has no weight {_some(foreign)}", "weights")
    return {name: tensor for name, tensor in tensors.items() if not served or name in served or name == _HEAD}


def _part(name: str) -> str:
    """Such as "model.layers" or "model.norm"."""
    return re.split(r"\.\d+\.", name.rpartition(".")[0] + ".")[0]


def _base_name(given: str, tensor: Any) -> str | None:
    """None for what PEFT keeps beside the base model's weights."""
    name = unwrapped(given)
    if ".original_module." in name:
        return None
    if ".lora_" not in name:
        return _PEFT.sub("", name)
    if ".lora_A." not in name and ".lora_embedding_B." not in name and raw_bytes(tensor).any():  # the others start at 0
        raise InvalidRequest(
            f"{given!r} is part of a trained LoRA adapter, and nothing tells whether it has been merged; send the model"
            " with `update_adapter`, or call its `merge_adapter` and leave the `lora_` tensors out",
            "weights",
        )
    return None


def _drop_tied_head(tensors: dict[str, Any], served: Collection[str]) -> None:
    """A tied output layer would send the embeddings twice."""
    name = next((name for name in (*tensors, *served) if name.endswith(_EMBEDDINGS)), None)
    if name and name not in tensors:
        tensors[name] = tensors.pop(_HEAD)
    elif name and _same(tensors[name], tensors[_HEAD]):
        del tensors[_HEAD]


def _same(first: Any, second: Any) -> bool:
    if hasattr(first, "data_ptr") and hasattr(second, "data_ptr") and first.data_ptr() == second.data_ptr():
        return True
    return first.nbytes == second.nbytes and bool((raw_bytes(first) == raw_bytes(second)).all())


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
