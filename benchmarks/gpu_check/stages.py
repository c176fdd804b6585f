"""The stages, and the process that each runs in.

A stage is a function of the device's name that yields results. A result has a "name", and "ok" if it is a check.
"""

import contextlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple, TextIO

import psutil

REHEARSAL_PATIENCE = 5  # the limits are for a card with 16 cores


class Stage(NamedTuple):
    function: str
    seconds: float
    arguments: tuple[str, ...] = ()


# The limits up to "families" add up to 8 minutes, which leaves one for the build.
STAGES = {
    "machine": Stage("benchmarks.gpu_check.model:describe_machine", 30),
    "bits": Stage("benchmarks.gpu_check.bits:check", 130),
    "speed": Stage("benchmarks.gpu_check.speed:measure", 80),
    "server": Stage("benchmarks.gpu_check.server:check", 110),
    "families": Stage("benchmarks.gpu_check.families:check", 130),
    "profile": Stage("benchmarks.gpu_check.speed:profile", 90),
    "sweep": Stage("benchmarks.gpu_check.sweep:measure", 270),
    "host": Stage("benchmarks.gpu_host:results", 60),
    "tests": Stage("benchmarks.gpu_check.suite:check", 480),
    "bits-int8": Stage("benchmarks.gpu_check.bits:check", 150, ("int8",)),
    "speed-int8": Stage("benchmarks.gpu_check.speed:measure", 90, ("int8",)),
    "bits-int4": Stage("benchmarks.gpu_check.bits:check", 150, ("int4",)),
    "speed-int4": Stage("benchmarks.gpu_check.speed:measure", 90, ("int4",)),
}


def run_stages(stages: dict[str, Stage], device: str, out: Path) -> bool:
    """Whether all passed. If the device cannot be used, nothing follows the stage "machine"."""
    out.mkdir(parents=True, exist_ok=True)
    entries = {name: {"status": "not run"} for name in stages}
    report, path = {"version": 1, "device": device, "stages": entries}, out / "gpu-check.json"

    def save() -> None:
        (draft := path.with_suffix(".new")).write_text(json.dumps(report, indent=1))
        draft.replace(path)

    with (out / "gpu-check.log").open("w") as log:
        for name, stage in stages.items():
            print(f"== {name}", file=log, flush=True)
            print(f"== {name}", flush=True)
            entries[name] = entry = {"status": "running", "seconds": 0, "results": []}
            save()
            _run(stage, device, log, entry, save)
            save()
            print(f"   {entry['status']} in {entry['seconds']} s", flush=True)
            if name == "machine" and entry["status"] == "failed":
                break
    failed = [name for name, entry in entries.items() if entry["status"] != "passed"]
    print(f"{'Not passed: ' + ', '.join(failed) if failed else 'All passed'}. See {path} and {log.name}")
    return not failed


def _run(stage: Stage, device: str, log: TextIO, entry: dict, save) -> None:
    start, limit = time.monotonic(), stage.seconds * (REHEARSAL_PATIENCE if device == "cpu" else 1)
    with tempfile.NamedTemporaryFile("r") as results:
        command = [sys.executable, "-u", "-m", __name__, results.name, stage.function, device, *stage.arguments]
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, stdin=subprocess.DEVNULL)
        try:
            code, unread = None, ""
            while code is None and time.monotonic() < start + limit:
                time.sleep(0.1)
                code = process.poll()
                *lines, unread = (unread + results.read()).split("\n")
                for result in map(json.loads, lines):
                    entry["results"].append(result)
                    save()
                    print(_line(result), flush=True)
        finally:
            _end(process)
    passed = code == 0 and all(result.get("ok", True) for result in entry["results"])
    entry["status"] = "timed out" if code is None else "passed" if passed else "failed"
    entry["seconds"] = round(time.monotonic() - start, 1)


def _end(process: psutil.Popen) -> None:
    """With all that it started, which could keep the card's memory from the next stage."""
    if process.poll() is None:
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def _line(result: dict) -> str:
    mark = {True: "ok", False: "FAIL", None: ""}[result.get("ok")]
    shown = {key: value for key, value in result.items() if key not in ("name", "ok")}
    facts = (f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in shown.items())
    return f"{mark:5}{result['name']}  {' '.join(facts)}".rstrip()


def _serve_stage(results: str, function: str, *arguments: str) -> None:
    os.environ |= {"HF_HUB_OFFLINE": "1", "BATON_TEST_DEVICE": arguments[0]}
    with Path(results).open("a") as file:
        try:
            for result in pkgutil.resolve_name(function)(*arguments):
                print(json.dumps(result), file=file, flush=True)
        except Exception as error:
            print(json.dumps({"name": "the stage broke off", "ok": False, "error": repr(error)[:500]}), file=file)
            raise


if __name__ == "__main__":
    _serve_stage(*sys.argv[1:])
