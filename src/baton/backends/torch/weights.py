"""How matrices lie on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.checkpoints.weights import Quantized

_RUNS = (128, 64, 32, 16)
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class Dense:
    values: Tensor  # [outputs, inputs]

    def rows(self, index: Tensor | slice) -> Tensor:
        return self.values[index].float()


@dataclass(frozen=True)
class Packed:
    """Columns are ordered by group, so that each `run` of them has one scale and one zero point."""

    bits: int
    run: int
    values: Tensor  # uint8 [outputs, columns * bits / 8]; of two columns in a byte, the first has the low bits
    scales: Tensor  # float16 [outputs, columns / run]
    zeros: Tensor
    sources: Tensor | None  # each column's input, or one past the last input for padding; None if all are in order
    places: Tensor | None  # each input's column

    def rows(self, index: Tensor | slice) -> Tensor:
        """As float32, with the inputs in their own order."""
        values = self.values[index]
        if self.bits == 4:
            values = torch.stack((values & 15, values >> 4), dim=-1)
        runs = values.reshape(len(values), -1, self.run).float()
        rows = ((runs - self.zeros[index].unsqueeze(-1)) * self.scales[index].unsqueeze(-1)).flatten(1)
        return rows if self.places is None else rows.index_select(1, self.places)


Block = Dense | Packed


@dataclass(frozen=True)
class DeviceMatrix:
    blocks: list[Block]  # their rows, one after another
    bias: Tensor | None

    @property
    def rows(self) -> int:
        return sum(len(block.values) for block in self.blocks)

    @cached_property
    def columns(self) -> int:
        return self.blocks[0].rows(slice(1)).shape[1]


def upload_parts(parts: Sequence[NDArray[Any] | Quantized], device: torch.device) -> list[Block]:
    """Neighbours of one format become one block, and so one kernel launch."""
    blocks: list[Block] = []
    for _, same in groupby(parts, key=_format):
        alike: list[Any] = list(same)
        blocks.append(_packed(alike, device) if isinstance(alike[0], Quantized) else _dense(alike, device))
    return blocks


def _format(part: NDArray[Any] | Quantized) -> object:
    return (part.bits, part.groups.tobytes()) if isinstance(part, Quantized) else part.dtype.name


def _dense(parts: list[NDArray[Any]], device: torch.device) -> Dense:
    """The CPU device multiplies in float32, and converting at every step would take longer than that."""
    values = torch.from_numpy(np.concatenate(parts).view(np.uint8)).view(_DTYPES[parts[0].dtype.name])
    return Dense(values.float() if device.type == "cpu" else values.to(device))


def _packed(parts: list[Quantized], device: torch.device) -> Packed:
    def upload(array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(device)

    bits, groups = parts[0].bits, parts[0].groups
    run, places, run_groups = _arrange(groups)
    sources = np.full(len(run_groups) * run, len(groups))
    sources[places] = np.arange(len(groups))
    in_order = np.array_equal(sources, np.arange(len(groups)))

    def pack(values: NDArray[np.uint8]) -> NDArray[Any]:
        values = values if in_order else values.take(sources, axis=1, mode="clip")
        return values[:, 0::2] | values[:, 1::2] << 4 if bits == 4 else values

    return Packed(
        bits,
        run,
        values=upload(np.concatenate([pack(part.values) for part in parts])),
        scales=upload(np.concatenate([part.scales[:, run_groups] for part in parts])),
        zeros=upload(np.concatenate([part.zeros[:, run_groups] for part in parts])),
        sources=None if in_order else upload(sources),
        places=None if in_order else upload(places),
    )


def _arrange(groups: NDArray[np.int32]) -> tuple[int, NDArray[np.int64], NDArray[np.int64]]:
    """The longest run that adds no more padding than the shortest, each input's column, and each run's group."""
    sizes = np.bincount(groups)
    run = min(_RUNS, key=lambda run: int((-sizes % run).sum()))
    padding = -sizes % run
    order = np.argsort(groups, kind="stable")
    places = np.empty(len(groups), np.int64)
    places[order] = np.arange(len(groups)) + (np.cumsum(padding) - padding)[groups[order]]
    return run, places, np.arange(len(sizes)).repeat((sizes + padding) // run)
