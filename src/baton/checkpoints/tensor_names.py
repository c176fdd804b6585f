"""One name for each tensor, whatever wrapped the model when it was saved."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from baton.request.errors import SetupError

T = TypeVar("T")

# torch.compile, FSDP, activation checkpointing and PEFT wrap modules at any depth. DDP wraps the whole model.
_INNER_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer|modules_to_save\.[^.]+)\."
)
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.)+")
_TEXT_TOWER = re.compile(r"^(model\.)?language_model\.(model\.)?")
_ENCODER = re.compile(r"^(bert|roberta)\.")
_OLDER_NORMS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
# Buffers that follow from the config, layers that only predict drafts, and PEFT's copy of a module that it replaced.
_UNUSED = re.compile(r"embeddings\.(position|token_type)_ids$|^(model\.)?mtp\.|\.original_module\.")


def text_model_names(names: Iterable[str]) -> dict[str, str]:
    """The plain name of each tensor that the text model needs, by its stored name.

    A decoder's start with `model.` or `lm_head.`. An encoder's have no prefix, as in a bare BertModel.
    """
    plain = {name: _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", name)) for name in names}
    plain = {stored: name for stored, name in plain.items() if not _UNUSED.search(name)}
    if any(map(_TEXT_TOWER.match, plain.values())):
        return {
            stored: _TEXT_TOWER.sub("model.", name).replace("model.lm_head.", "lm_head.")
            for stored, name in plain.items()
            if _TEXT_TOWER.match(name) or name.startswith(("lm_head.", "score."))
        }
    if "embed_tokens.weight" in plain.values():  # a decoder that was saved without its head
        return {stored: name if name.startswith("lm_head.") else f"model.{name}" for stored, name in plain.items()}
    return {stored: _encoder_name(name) for stored, name in plain.items()}


def text_model_tensors(source: str, tensors: Mapping[str, T]) -> dict[str, T]:
    stored_as: dict[str, str] = {}
    for stored, name in text_model_names(tensors).items():
        if ".lora_" in name:  # its weights look the same before and after a merge, so neither can be assumed
            raise SetupError(
                f"{source} has the adapter's tensor {stored}: merge the adapter and leave out the lora_ tensors, "
                "or save the adapter alone and load it as one"
            )
        if stored_as.setdefault(name, stored) != stored:
            raise SetupError(f"{source} has two tensors for {name}: {stored_as[name]} and {stored}")
    return {name: tensors[stored] for name, stored in stored_as.items()}


def _encoder_name(name: str) -> str:
    for older, newer in _OLDER_NORMS.items():
        name = name.replace(older, newer)
    return _ENCODER.sub("", name)
