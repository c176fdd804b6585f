"""torch's kinds. Values cross; an autograd graph does not, so a tensor that needs grad arrives as a leaf."""

from typing import Any

import numpy as np
import torch

from baton.wire.errors import WireError
from baton.wire.kinds import register

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def load_device(name: str) -> torch.device:
    """The sender's device if this process has it, otherwise the CPU."""
    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return device
    here = torch.accelerator.current_accelerator(check_available=True)
    if here is not None and here.type == device.type and (device.index or 0) < torch.accelerator.device_count():
        return device
    return torch.device("cpu")


def _dump_dense(tensor: torch.Tensor) -> list[object]:
    data = None
    if not tensor.is_meta:
        dense = tensor.resolve_conj().resolve_neg()
        dense = (dense.view(torch.uint8) if dense.itemsize == 1 else dense).cpu().contiguous()  # int4 cannot be copied
        # One element counts as contiguous at any stride, which `view` refuses.
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
    return [tensor.dtype, list(tensor.shape), str(tensor.device), data]


def _load_dense(dtype: torch.dtype, shape: list[int], device: str, data: memoryview | None) -> torch.Tensor:
    if data is None:
        return torch.empty(shape, dtype=dtype, device="meta")
    if not data.nbytes:
        return torch.empty(0, dtype=dtype, device=load_device(device)).reshape(shape)
    raw = np.frombuffer(data, np.uint8)
    if data.readonly or raw.ctypes.data % min(dtype.itemsize, 8):  # torch has no read-only or unaligned tensors
        raw = raw.copy()
    return torch.from_numpy(raw).view(dtype).reshape(shape).to(load_device(device))


def _dump_jagged(tensor: Any) -> list[object]:
    ragged = next(axis for axis, size in enumerate(tensor.shape) if isinstance(size, torch.SymInt))
    return [tensor.values().detach(), tensor.offsets(), tensor.lengths(), ragged]


def _load_jagged(values: torch.Tensor, offsets: torch.Tensor, lengths: Any, ragged: int) -> torch.Tensor:
    sizes = offsets.diff() if lengths is None else lengths
    if (
        not values.is_meta
        and ((sizes < 0) | (offsets[:-1] < 0) | (offsets[:-1] + sizes > values.size(ragged - 1))).any()
    ):
        raise WireError("a nested tensor's offsets lie outside its values")
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=ragged).detach()


def _load_nested(parts: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    return torch.nested.nested_tensor(parts, dtype=dtype, layout=torch.strided)


def _dump(tensor: torch.Tensor) -> object:
    data = tensor.detach()
    if data.layout == torch.jagged:
        layout, state = "jagged", _dump_jagged(data)
    elif data.is_nested:
        layout, state = "nested", [list(data.unbind()), data.dtype]
    elif data.layout == torch.strided and not data.is_quantized:
        layout, state = "dense", _dump_dense(data)
    else:
        raise WireError("cannot encode a sparse or quantized tensor; send its dense parts")
    return [layout, state, tensor.requires_grad]


_LOADERS: dict[str, Any] = {"dense": _load_dense, "jagged": _load_jagged, "nested": _load_nested}


def _load(state: Any) -> torch.Tensor:
    layout, parts, requires_grad = state
    tensor: torch.Tensor = _LOADERS[layout](*parts)
    return tensor.requires_grad_() if requires_grad else tensor


register(torch.Tensor, _dump, _load, "torch.tensor")
register(torch.nn.Parameter, _dump, lambda state: torch.nn.Parameter(_load(state), state[2]), "torch.parameter")
register(torch.dtype, str, _DTYPES.__getitem__, "torch.dtype")
register(torch.device, str, torch.device, "torch.device")
register(torch.Size, list, torch.Size, "torch.size")
