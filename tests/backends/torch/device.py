"""BATON_TEST_DEVICE=cuda runs this folder's tests on a card, with the Triton kernels."""

import os

from baton.backends.torch import TorchBackend

DEVICE = os.environ.get("BATON_TEST_DEVICE", "cpu")


def torch_backend(quantize: str = "none") -> TorchBackend:
    return TorchBackend(quantize, DEVICE, threads=1)
