"""Triton fixes on import whether it interprets or compiles, so each gets a process of its own."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton has no build for this platform")


def run_python(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_kernels_equal_the_reference_in_the_interpreter():
    assert " passed" in run_python("-m", "pytest", "-q", "--noconftest", HERE / "interpreted.py", interpret=True)


def test_kernels_compile_for_sm_90():
    kernels = [json.loads(line) for line in run_python(HERE / "compile_kernels.py", "90", interpret=False).splitlines()]
    assert {kernel["name"] for kernel in kernels} == {"_norm", "_activate", "_prepare", "_attend", "_matmul"}
    for kernel in kernels:
        assert kernel["binary"] > 0
        assert kernel["shared"] <= 227 * 1024
        if kernel["name"] in ("_attend", "_matmul"):  # one kind of instruction for decode and prefill
            assert kernel["products"] == ["wgmma.mma_async"]
