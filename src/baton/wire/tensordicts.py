"""TensorDict's kinds."""

from typing import Any

from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict

from baton.wire.kinds import register
from baton.wire.tensors import load_device


def _dump_frame(value: Any) -> list[object]:
    device = None if value.device is None else str(value.device)
    return [list(value.batch_size), device, list(value.names) if any(value.names) else None]


def _load_frame(batch_size: list[int], device: str | None, names: list[str | None] | None) -> dict[str, Any]:
    return {"batch_size": batch_size, "device": device and load_device(device), "names": names}


def _dump_stack(stack: Any) -> object:
    return [list(stack.tensordicts), stack.stack_dim]


register(
    TensorDict,
    lambda table: [dict(table.items()), _dump_frame(table)],
    lambda state: TensorDict(state[0], **_load_frame(*state[1])),
    "tensordict.table",
)
register(
    NonTensorData,
    lambda item: [item.data, _dump_frame(item)],
    lambda state: NonTensorData(data=state[0], **_load_frame(*state[1])),
    "tensordict.data",
)
register(NonTensorStack, _dump_stack, lambda state: NonTensorStack(*state[0], stack_dim=state[1]), "tensordict.stack")
register(
    LazyStackedTensorDict,
    _dump_stack,
    lambda state: LazyStackedTensorDict(*state[0], stack_dim=state[1]),
    "tensordict.lazy",
)
