"""A PEFT model's active LoRA adapter, as PEFT would save it."""

import json
from collections.abc import Mapping
from typing import Any

from baton.request.errors import InvalidRequest
from baton.rollouts.weights.names import unwrapped
from baton.rollouts.weights.upload import WeightsUpload, dtype_of


def adapter_upload(model: Any, state: Mapping[str, Any] | None) -> WeightsUpload:
    while not hasattr(model, "peft_config") and hasattr(model, "module"):  # DDP
        model = model.module
    model = getattr(model, "_orig_mod", model)
    if not getattr(model, "peft_config", None) or not hasattr(model, "get_base_model"):
        raise InvalidRequest(f"expected a PEFT model, not a {type(model).__name__}", "model")
    if len(active := model.active_adapters) != 1:
        raise InvalidRequest(f"one adapter must be active, not {len(active)}", "model")
    from peft import get_peft_model_state_dict

    state = {unwrapped(name): tensor for name, tensor in (model.state_dict() if state is None else state).items()}
    tensors = get_peft_model_state_dict(model, state, active[0], save_embedding_layers=False)
    for name, tensor in tensors.items():
        dtype_of(name, tensor)
    config = json.dumps(model.peft_config[active[0]].to_dict(), default=sorted)  # it holds sets
    return WeightsUpload(tensors, {"adapter_config": config})
