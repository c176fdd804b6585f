"""The CPU backend: Python lays out the weights and records the model, and the C++ core runs it."""

from baton.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
