"""Values to cells and back. torch and tensordict are imported only if a value is theirs."""

import sys
from collections.abc import Mapping, Sequence, Sized
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from baton.request.errors import InvalidRequest
from baton.rollouts.messages import Bytes, CellLayout, Column, Label
from baton.wire import WireError, decode, encode

# Making and reading templates took a tenth of a small put and take, so they are kept.
_MOST_TEMPLATES = 256
_templates: dict[tuple[object, ...], bytes] = {}


def pack(data: Mapping[str, Any]) -> list[tuple[Column, Bytes]]:
    """Each field's cells, end to end. Contiguous arrays and tensors are not copied."""
    in_tensordict = _is(data, "tensordict", "TensorDictBase")
    if not in_tensordict and not isinstance(data, Mapping):
        raise InvalidRequest(f"the data must be a dict or a TensorDict, not a {type(data).__name__}", "data")
    packed = []
    for field, value in data.items():
        if not isinstance(field, str):
            raise InvalidRequest(f"field names must be strings, not {field!r}", "data")
        try:
            packed.append(_pack_field(field, value, in_tensordict))
        except WireError as error:
            raise InvalidRequest(f"field {field!r}: {error.message}", "data") from error
    return packed


def labels(values: Any) -> list[Label] | None:
    """The entries of a `group` field, if they are integers or strings."""
    entries = values.tolist() if hasattr(values, "tolist") else values
    entries = [entry.item() if getattr(entry, "shape", None) == () else entry for entry in entries]
    return entries if all(type(entry) in (int, str) for entry in entries) else None


def unpack(columns: list[Column], data: Bytes) -> Any:
    """Rows that were put alike come back in one container of that kind, and others as a list."""
    if len({(column.layout.kind, column.layout.template) for column in columns}) == 1:
        return _unpack_alike(columns[0].layout, [size for column in columns for size in column.sizes], data)
    bounds = pairwise(accumulate((sum(column.sizes) for column in columns), initial=0))
    parts = [
        _unpack_alike(column.layout, column.sizes, data[begin:end].copy())  # the copy aligns it
        for column, (begin, end) in zip(columns, bounds, strict=True)
    ]
    if parts and all(isinstance(part, np.ndarray) and part.dtype.kind == "U" and part.ndim == 1 for part in parts):
        return np.concatenate(parts)  # they differ only in their longest string
    return [row for part in parts for row in (part.unbind(0) if hasattr(part, "unbind") else part)]


def as_tensordict(fields: dict[str, Any], rows: int) -> Any:
    from tensordict import NonTensorData, NonTensorStack, TensorDict

    def entry(value: Any) -> Any:
        return NonTensorStack(*(NonTensorData(data=row) for row in value)) if isinstance(value, list) else value

    return TensorDict({name: entry(value) for name, value in fields.items()}, batch_size=[rows])


def _is(value: object, module: str, *names: str) -> bool:
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in names))


def _flat(value: object) -> bytes:
    return bytes(encode(value, inline_bytes=sys.maxsize)[0])


def _template(value: Any) -> bytes:
    key = value.dtype, value.shape[1:], value.device
    if key not in _templates:
        if len(_templates) >= _MOST_TEMPLATES:
            _templates.clear()
        _templates[key] = _flat(value[:0])
    return _templates[key]


def _jagged_template(value: Any) -> bytes:
    """A row's dtype and shape, with None for its ragged axis."""
    return _flat([value.dtype, [size if type(size) is int else None for size in value.shape[1:]]])


@lru_cache(maxsize=_MOST_TEMPLATES)
def _from_template(template: bytes) -> Any:
    return decode([template])


def _length(row: Any) -> int:
    if hasattr(row, "shape"):
        return int(row.shape[0]) if len(row.shape) else 1
    return len(row) if isinstance(row, Sized) else 1


def _pack_field(field: str, value: Any, in_tensordict: bool) -> tuple[Column, Bytes]:
    is_tensor, is_array = _is(value, "torch", "Tensor"), isinstance(value, np.ndarray)
    if is_tensor and value.requires_grad:
        value = value.detach()
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        what = "has no axes" if hasattr(value, "ndim") else f"is a {type(value).__name__}"
        raise InvalidRequest(f"field {field!r} {what}; give an array, tensor or list with one entry a row", "data")
    rows: Sequence[Any]
    if is_tensor and value.is_nested:
        if value.layout == sys.modules["torch"].jagged:
            layout = CellLayout("jagged", _jagged_template(value), in_tensordict)
        else:
            layout = CellLayout("nested", b"", in_tensordict)
        rows = value.unbind()
    elif is_tensor or (is_array and not value.dtype.hasobject):
        _, *buffers = encode(value, inline_bytes=0)
        data, count = np.frombuffer(buffers[0] if buffers else b"", np.uint8), len(value)
        sizes, lengths = [len(data) // max(count, 1)] * count, [value.shape[1] if value.ndim > 1 else 1] * count
        return Column(field, CellLayout("dense", _template(value), in_tensordict), sizes, lengths), data
    elif is_array:
        layout, rows = CellLayout("objects", _template(value)), list(value)
    elif _is(value, "tensordict", "NonTensorStack", "NonTensorData"):
        layout, rows = CellLayout("list", b"", in_tensordict), value.tolist()
    elif _is(value, "tensordict", "TensorDictBase"):
        layout, rows = CellLayout("tensordict", b"", in_tensordict), value.unbind(0)
    elif isinstance(value, list | tuple):
        layout, rows = CellLayout("list", b"", in_tensordict), value
    else:
        raise InvalidRequest(f"field {field!r} is a {type(value).__name__}; make it an array, tensor or list", "data")
    cells = [_flat(row) for row in rows]
    column = Column(field, layout, list(map(len, cells)), list(map(_length, rows)))
    return column, np.frombuffer(b"".join(cells), np.uint8)


def _unpack_alike(layout: CellLayout, sizes: list[int], data: Bytes) -> Any:
    if layout.kind == "dense":
        return _unpack_dense(_from_template(layout.template), len(sizes), data)
    rows = [decode([data.data[begin:end]]) for begin, end in pairwise(accumulate(sizes, initial=0))]
    if layout.kind == "list":
        return rows
    if layout.kind == "objects":
        template = _from_template(layout.template)
        array = np.empty((len(rows), *template.shape[1:]), template.dtype)
        for index, row in enumerate(rows):
            array[index] = row
        return array
    import torch

    if layout.kind == "tensordict":
        return torch.stack(rows)
    if layout.template:  # without one, as in early snapshots, torch guesses the ragged axis from the rows
        axis = _from_template(layout.template)[1].index(None)
        values = torch.cat(rows, axis)
        lengths = [row.shape[axis] for row in rows]
        offsets = torch.tensor([0, *accumulate(lengths)], device=values.device)
        return torch.nested.nested_tensor_from_jagged(values, offsets, None, axis + 1, min(lengths), max(lengths))
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged if layout.kind == "jagged" else torch.strided)


def _unpack_dense(template: Any, count: int, data: Bytes) -> Any:
    shape = (count, *template.shape[1:])
    if isinstance(template, np.ndarray):
        return data.view(template.dtype).reshape(shape) if len(data) else np.empty(shape, template.dtype)
    import torch

    if not len(data):
        return template.new_empty(shape)
    return torch.from_numpy(data).view(template.dtype).reshape(shape).to(template.device)
