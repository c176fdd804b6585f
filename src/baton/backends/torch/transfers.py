"""Copies to and from a device, and clocks on it. Each only joins the device's queue, so the host goes on meanwhile."""

import time
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(values: NDArray[Any], device: torch.device) -> Tensor:
    """Ready for a non-blocking copy. From memory that is not pinned, CUDA may first wait for the whole queue."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)


class Moment:
    """When the device has done all that is in its queue now."""

    def __init__(self, device: torch.device) -> None:
        self._time, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        self.wait()
        return float(earlier._event.elapsed_time(self._event)) / 1e3


class Readback:
    """Tensors as they are at this point of the queue. Reading them waits for nothing that is queued later."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [_to_host(each) if each.is_cuda else each for each in tensors]
        self._done = Moment(tensors[0].device)

    def read(self) -> list[Tensor]:
        self._done.wait()
        return self._copies

    def lists(self) -> list[Any]:
        return [each.tolist() for each in self.read()]


def _to_host(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
