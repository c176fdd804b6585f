"""The storage of pages and states."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton.backends.base import Bytes
from baton.backends.layer_cache import PAGE_TOKENS, CacheShape, FullKV, WindowKV
from baton.backends.step import Copy, PageCopy


class TorchCache:
    """A layer's keys and values are [2, slots, heads, head size], and its recurrent states are [states, floats].

    A slot is page * PAGE_TOKENS + offset. The ring of state s is the `ring_pages` pages from s * ring_pages on.
    """

    def __init__(self, shape: CacheShape, pages: int, states: int, longest_span: int, device: torch.device) -> None:
        self.pages, self.states, self.longest_span, self.device = pages, states, longest_span, device
        self.token_bytes = shape.token_bytes
        self.state_bytes = shape.state_bytes(longest_span)
        self.layers: list[Tensor] = []
        self._paged: list[Tensor] = []
        self._by_state: list[Tensor] = []  # views whose first axis is the state
        for layer in shape.layers:
            if isinstance(layer, FullKV | WindowKV):
                count = pages if isinstance(layer, FullKV) else states * layer.ring_pages(longest_span)
                size = (2, count * PAGE_TOKENS, layer.heads, layer.head_size)
                data = torch.empty(size, dtype=torch.float16, device=device)
            else:
                data = torch.empty((states, layer.floats), dtype=torch.float32, device=device)
            self.layers.append(data)
            if isinstance(layer, FullKV):
                self._paged.append(data)
            else:
                halves = data if isinstance(layer, WindowKV) else [data]
                self._by_state += [half.view(states, -1).view(torch.uint8) for half in halves]

    def read(self, pages: Sequence[int], begin: int, end: int) -> Bytes:
        if begin == end or not self._paged:
            return np.empty((end - begin, self.token_bytes), np.uint8)
        slots = self._slots(pages, begin, end)
        rows = torch.cat([layer.movedim(1, 0)[slots].flatten(1) for layer in self._paged], dim=1)
        return rows.view(torch.uint8).cpu().numpy()

    def write(self, pages: Sequence[int], begin: int, rows: Bytes) -> None:
        if not rows.size:
            return
        slots = self._slots(pages, begin, begin + len(rows))
        values = torch.from_numpy(rows.copy()).to(self.device).view(torch.float16)
        for layer, part in zip(self._paged, values.split([each[:, 0].numel() for each in self._paged], 1), strict=True):
            layer.movedim(1, 0)[slots] = part.unflatten(1, layer[:, 0].shape)

    def read_state(self, state: int, begin: int, end: int) -> Bytes:
        return torch.cat(self._state_parts(state, begin, end)).cpu().numpy()

    def write_state(self, state: int, begin: int, data: Bytes) -> None:
        parts = self._state_parts(state, begin, begin + len(data))
        values = torch.from_numpy(data.copy()).to(self.device).split([len(part) for part in parts])
        for part, value in zip(parts, values, strict=True):
            part.copy_(value)

    def copy(self, copy: Copy) -> None:
        if isinstance(copy, PageCopy):
            for layer in self._paged:
                by_page = layer.unflatten(1, (-1, PAGE_TOKENS))
                by_page[:, copy.target] = by_page[:, copy.source]
        else:
            for part in self._by_state:
                part[copy.target] = part[copy.source]

    def _state_parts(self, state: int, begin: int, end: int) -> list[Tensor]:
        parts, at = [], 0
        for part in self._by_state:
            parts.append(part[state, max(begin - at, 0) : max(end - at, 0)])
            at += part.shape[1]
        return parts

    def _slots(self, pages: Sequence[int], begin: int, end: int) -> Tensor:
        page, offset = np.divmod(np.arange(begin, end), PAGE_TOKENS)
        table = np.array(pages[page[0] : page[-1] + 1], np.int64)
        if len(table) <= page[-1] - page[0] or ((table < 0) | (table >= self.pages)).any():
            raise ValueError("there are too few pages, or one outside the cache")
        return torch.from_numpy(table[page - page[0]] * PAGE_TOKENS + offset).to(self.device)
