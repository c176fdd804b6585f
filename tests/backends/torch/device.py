"""BATON_TEST_DEVICE=cuda runs this folder's tests on a card, with the Triton kernels."""

from baton.backends.torch import TorchBackend
from tests.support.logits import TORCH_DEVICE as DEVICE


def torch_backend(quantize: str = "none") -> TorchBackend:
    return TorchBackend(quantize, DEVICE, threads=1)
