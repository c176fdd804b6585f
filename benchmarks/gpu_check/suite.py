"""The project's own tests of the torch backend, on the device."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from xml.etree import ElementTree

PATHS = ["tests/backends/torch", "tests/backends/test_operations.py", "tests/engine/test_layer_kinds.py"]
PATHS += ["tests/models/test_encoders.py"]


def check(device: str) -> Iterator[dict]:
    """The stage's process has put the device in BATON_TEST_DEVICE."""
    for path in PATHS:
        with tempfile.NamedTemporaryFile() as report:
            options = ["-q", "--tb=short", "-k", "torch", "-p", "no:cacheprovider", f"--junitxml={report.name}"]
            code = subprocess.run([sys.executable, "-m", "pytest", *options, path]).returncode
            cases = ElementTree.parse(report.name).findall(".//testcase")
        failed = [case.get("name") for case in cases if any(each.tag in ("failure", "error") for each in case)]
        skipped = [case.get("name") for case in cases if case.find("skipped") is not None]
        yield {"name": path, "ok": code == 0, "tests": len(cases), "failed": failed, "skipped": skipped}
