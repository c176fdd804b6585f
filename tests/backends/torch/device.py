"""BATON_TEST_DEVICE=cuda runs this folder's tests on a card, with the Triton kernels."""

from importlib.metadata import version

from packaging.version import Version

from baton.backends.torch import TorchBackend
from tests.support.logits import TORCH_DEVICE as DEVICE


def interpreter_fault() -> str:
    """Why Triton's interpreter cannot run here, if it cannot."""
    broken = Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4")
    return "this Triton's interpreter needs a numpy before 2.4" if broken else ""


def torch_backend(quantize: str = "none") -> TorchBackend:
    return TorchBackend(quantize, DEVICE, threads=1)
