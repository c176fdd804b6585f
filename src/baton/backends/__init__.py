"""The arithmetic: `ops` and `network` are the side that models see, `base` and `step` the side that engines see."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from baton.backends.base import Backend, Quantize
from baton.request.errors import SetupError

BackendName = Literal["auto", "cpu", "torch"]


def create_backend(
    name: BackendName = "auto", quantize: Quantize = "none", device: str | None = None, threads: int | None = None
) -> Backend:
    if name == "auto":
        name = "torch" if device not in (None, "cpu") or (device is None and gpu_count()) else "cpu"
    if name == "cpu":
        if device not in (None, "cpu"):
            raise SetupError(f"the cpu backend cannot use device {device!r}; pass --backend torch")
        from baton.backends.cpu import CpuBackend

        return CpuBackend(quantize, threads)
    if find_spec("torch") is None:
        raise SetupError("the torch backend needs PyTorch; install Baton with its [gpu] or [torch] extra")
    from baton.backends.torch import TorchBackend

    return TorchBackend(quantize, device, threads)


def gpu_count() -> int:
    """Importing torch takes seconds, so look for a driver first (the second path is WSL's)."""
    if not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")) or find_spec("torch") is None:
        return 0
    import torch

    return torch.cuda.device_count()
