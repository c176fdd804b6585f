"""The storage of pages and states."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from baton.backends.base import Bytes
from baton.backends.layer_cache import PAGE_TOKENS, CacheShape, FullKV, WindowKV
from baton.backends.step import Copy, PageCopy


class TorchCache:
    """A layer's keys and values are [2, slots, heads, head size], and its recurrent states are [states, floats].

    A slot is page * PAGE_TOKENS + offset. The ring of state s is the `ring_pages` pages from s * ring_pages on.
    Any thread may read and write pages and states that no step is changing.
    """

    def __init__(self, shape: CacheShape, pages: int, states: int, longest_span: int, device: torch.device) -> None:
        self.pages, self.states, self.longest_span, self.device = pages, states, longest_span, device
        self.token_bytes = shape.token_bytes
        self.state_bytes = shape.state_bytes(longest_span)
        self.layers: list[Tensor] = []
        self._by_state: list[Tensor] = []  # views whose first axis is the state
        # PyTorch lends the streams of one priority in turn. One that also recorded a graph would record these copies.
        self._stream = torch.cuda.Stream(device, -1) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

        def halves(layer: FullKV | WindowKV, count: int, *outer: int) -> Tensor:
            size = (*outer, 2, count * PAGE_TOKENS, layer.heads, layer.head_size)
            return torch.empty(size, dtype=torch.float16, device=device)

        # Paged layers of one shape share a tensor, so that one launch copies a token's or a page's share of them all.
        alike = Counter(layer for layer in shape.layers if isinstance(layer, FullKV))
        self._paged = [halves(layer, pages, count) for layer, count in alike.items()]
        unused = {layer: iter(data) for layer, data in zip(alike, self._paged, strict=True)}
        for layer in shape.layers:
            if isinstance(layer, FullKV):
                data = next(unused[layer])
            elif isinstance(layer, WindowKV):
                data = halves(layer, states * layer.ring_pages(longest_span))
                self._by_state += [half.view(states, -1).view(torch.uint8) for half in data]
            else:
                data = torch.empty((states, layer.floats), dtype=torch.float32, device=device)
                self._by_state.append(data.view(torch.uint8))
            self.layers.append(data)

    def read(self, pages: Sequence[int], begin: int, end: int) -> Bytes:
        if begin == end or not self._paged:
            return np.empty((end - begin, self.token_bytes), np.uint8)
        with self._beside_the_steps():
            slots = self._slots(pages, begin, end)
            rows = torch.cat([layers.movedim(2, 0)[slots].flatten(1) for layers in self._paged], dim=1)
            return rows.view(torch.uint8).cpu().numpy()

    def write(self, pages: Sequence[int], begin: int, rows: Bytes) -> None:
        if not rows.size:
            return
        with self._beside_the_steps():
            slots, by_slot = self._slots(pages, begin, begin + len(rows)), [each.movedim(2, 0) for each in self._paged]
            values = torch.from_numpy(rows.copy()).to(self.device).view(torch.float16)
            parts = torch.split(values, [each[0].numel() for each in by_slot], 1)
            for layers, part in zip(by_slot, parts, strict=True):
                layers[slots] = torch.unflatten(part, 1, layers.shape[1:])

    def read_state(self, state: int, begin: int, end: int) -> Bytes:
        with self._beside_the_steps():
            return torch.cat(self._state_parts(state, begin, end)).cpu().numpy()

    def write_state(self, state: int, begin: int, data: Bytes) -> None:
        with self._beside_the_steps():
            parts = self._state_parts(state, begin, begin + len(data))
            values = torch.split(torch.from_numpy(data.copy()).to(self.device), [len(part) for part in parts])
            for part, value in zip(parts, values, strict=True):
                part.copy_(value)

    def copy(self, copy: Copy) -> None:
        if isinstance(copy, PageCopy):
            for layers in self._paged:
                by_page = torch.unflatten(layers, 2, (-1, PAGE_TOKENS))
                by_page[:, :, copy.target] = by_page[:, :, copy.source]
        else:
            for part in self._by_state:
                part[copy.target] = part[copy.source]

    @contextmanager
    def _beside_the_steps(self) -> Iterator[None]:
        """On the steps' own stream, each copy would wait for a whole step."""
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()

    def _state_parts(self, state: int, begin: int, end: int) -> list[Tensor]:
        if not 0 <= state < self.states:
            raise ValueError("a state is outside the cache")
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
