"""Stages that end in each of the ways that a real one can. This imports little, since each starts a process."""

import os
import subprocess
import sys
import time


def run(device, ending):
    yield {"name": device, "ok": ending != "fails"}
    if ending == "raises":
        raise RuntimeError("an illegal memory access")
    if ending == "crashes":
        os._exit(9)
    if ending == "hangs":
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
        yield {"name": "child", "pid": child.pid}
        time.sleep(60)
