"""Triton fixes on import whether it interprets or compiles, so each gets a process of its own."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.backends.torch.device import DEVICE, interpreter_fault

HERE = Path(__file__).parent
KERNELS = {"_norm", "_activate", "_prepare", "_attend", "_finish", "_matmul", "_choose"}

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton has no build for this platform")


def run_python(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_kernels_equal_the_reference():
    if DEVICE == "cpu" and (fault := interpreter_fault()):
        pytest.skip(fault)
    assert " passed" in run_python(
        "-m", "pytest", "-q", "--tb=short", "--noconftest", HERE / "interpreted.py", interpret=DEVICE == "cpu"
    )


def test_kernels_compile_for_sm_90_without_spills():
    printed = run_python("-m", "tests.backends.torch.compile_kernels", "90", interpret=False)
    kernels = [json.loads(line) for line in printed.splitlines()]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["spills"] == 0, kernel
        assert kernel["shared"] <= 227 * 1024
        if kernel["name"] in ("_attend", "_matmul"):  # one kind of instruction for decode and prefill
            assert kernel["products"] == ["wgmma.mma_async"]
            assert kernel["in_flight"] > 0, kernel  # later blocks load while one is multiplied
