import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "benchmarks/gpu.py"


@pytest.mark.parametrize("quantize", ["none", "int4"])
def test_the_gpu_benchmark_passes_its_checks_on_the_cpu_device(monkeypatch, capsys, quantize):
    monkeypatch.setattr("sys.argv", ["gpu.py", "--tiny", "--device", "cpu", "--quantize", quantize])
    assert runpy.run_path(str(SCRIPT))["main"]() == 0
    printed = capsys.readouterr().out
    assert printed.count("\nok ") == 5
    assert "decode, 64 sequences" in printed
