"""The KV pool's storage."""

import numpy as np
import torch
from numpy.typing import NDArray

from baton.backends.base import PAGE_TOKENS
from baton.backends.ops import KVShape


class TorchCache:
    def __init__(self, shape: KVShape, pages: int, device: torch.device) -> None:
        self.pages = pages
        size = (shape.layers, 2, pages * PAGE_TOKENS, shape.heads, shape.head_size)  # keys, then values
        self.data = torch.empty(size, dtype=torch.float16, device=device)

    def read(self, slots: NDArray[np.int32]) -> NDArray[np.uint16]:
        rows = self.data.movedim(2, 0)[self._index(slots)]
        return rows.flatten(1).contiguous().cpu().numpy().view(np.uint16)

    def write(self, slots: NDArray[np.int32], rows: NDArray[np.uint16]) -> None:
        by_slot = self.data.movedim(2, 0)
        values = torch.from_numpy(rows.view(np.float16).copy()).to(self.data.device)
        by_slot[self._index(slots)] = values.reshape(len(slots), *by_slot.shape[1:])

    def _index(self, slots: NDArray[np.int32]) -> torch.Tensor:
        if ((slots < 0) | (slots >= self.pages * PAGE_TOKENS)).any():
            raise ValueError("a slot lies outside the KV pool")
        return torch.from_numpy(slots.astype(np.int64)).to(self.data.device)
