"""numpy's kinds."""

from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from baton.wire.errors import WireError
from baton.wire.kinds import register


def _dump_dtype(dtype: np.dtype[Any]) -> object:
    if dtype.kind == "T":
        return "T"
    if dtype.type.__module__ == "ml_dtypes":
        return {"ml_dtypes": dtype.name}
    if dtype.names and any(dtype[name].base.type.__module__ == "ml_dtypes" for name in dtype.names):
        raise WireError("cannot encode a structured array with an ml_dtypes field")
    return dtype_to_descr(dtype)


def _load_dtype(state: Any) -> Any:
    if isinstance(state, dict):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, state["ml_dtypes"]))
    return descr_to_dtype(state)


def _dump_array(array: NDArray[Any]) -> object:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise WireError("cannot encode a masked array; send its data and its mask")
    flat = np.ascontiguousarray(array).reshape(-1)
    # Viewed as bytes, because bf16 and datetimes have no buffer protocol.
    data = flat.tolist() if array.dtype.hasobject else flat.view(np.uint8).data
    return [_dump_dtype(array.dtype), list(array.shape), data]


def _load_array(state: Any) -> Any:
    dtype, shape, data = _load_dtype(state[0]), state[1], state[2]
    if dtype.hasobject:  # never from raw bytes, which would be taken for pointers
        if not isinstance(data, list):
            raise ValueError("an array of objects came as bytes")
        array = np.empty(len(data), dtype)
        for index, item in enumerate(data):
            array[index] = item
    else:
        array = np.frombuffer(data, dtype)
    # ZeroMQ packs frames under 8 KiB into one buffer at any offset. Larger ones are aligned.
    return (array if array.flags.aligned else array.copy()).reshape(shape)


register(np.ndarray, _dump_array, _load_array, "numpy.array")
register(np.generic, lambda item: _dump_array(np.asarray(item)), lambda state: _load_array(state)[()], "numpy.scalar")
register(np.dtype, _dump_dtype, _load_dtype, "numpy.dtype")
