"""The quick stages of `make gpu-check` on the CPU, and the runner around them."""

import json
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from baton.backends.torch import reference
from benchmarks import gpu_host
from benchmarks.gpu_check import bits, speed, stages
from benchmarks.gpu_check.stages import Stage, run_stages
from tests.support.servers import is_gone, wait_for


def test_the_check_of_bits_notices_a_kernel_that_depends_on_the_batch(monkeypatch):
    def matmul(x, block, bias, out, accumulate, plain=reference.matmul):
        plain(x * (1 + 2**-20) if len(x) == 20 else x, block, bias, out, accumulate)

    monkeypatch.setattr(reference, "matmul", matmul)
    failed = [result["name"] for result in bits.check("cpu") if not result["ok"]]
    assert failed == ["decoding beside 19"]  # a graph pads those 20 rows to 32


def test_speed_and_profile():
    _, *steps = speed.measure("cpu", "int4")
    assert len(steps) == 11 and all(step["of_bandwidth"] > 0 for step in steps)
    assert all(result["ok"] for result in speed.profile("cpu"))


def test_the_hosts_share_of_a_step(monkeypatch):
    monkeypatch.setattr(gpu_host, "STEPS", 3)
    backend, in_all, _ = gpu_host.measure(gpu_host.SAMPLINGS["with penalties"], streams=4, tokens=20)
    assert 0 < backend < in_all


def test_a_stage_that_fails_or_hangs_costs_only_itself(tmp_path, monkeypatch):
    """The runner's clock stands still until the hanging stage has written, so no limit depends on this machine."""

    def report():
        return json.loads((tmp_path / "gpu-check.json").read_text())["stages"]

    def clock():
        return 100.0 * (len(report()["hangs"].get("results", [])) == 2)

    monkeypatch.chdir(Path(__file__).parents[3])
    monkeypatch.setattr(stages, "time", SimpleNamespace(monotonic=clock, sleep=time.sleep))
    endings = ["fails", "raises", "crashes", "hangs", "passes"]
    chosen = {name: Stage("tests.backends.torch.stand_in_stages:run", 10, (name,)) for name in endings}
    assert not run_stages(chosen, "cuda:3", tmp_path)
    assert [each["status"] for each in report().values()] == ["failed", "failed", "failed", "timed out", "passed"]
    assert all(each["results"][0]["name"] == "cuda:3" for each in report().values())
    assert "an illegal memory access" in report()["raises"]["results"][1]["error"]
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(report()["hangs"]["results"][1]["pid"])
        wait_for(lambda: is_gone(child), timeout=20)
