"""The PyTorch backend: Triton kernels and CUDA graphs on a GPU, and plain reference kernels on the CPU device."""

from baton.backends.torch.backend import TorchBackend

__all__ = ["TorchBackend"]
