"""The rolling upgrade of docs/routing.md, with its own commands, under a client that never stops."""

import contextlib
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.router.fleets import ENV, chat, name_of, routed, serving, stream

PAGE = (Path(__file__).parents[2] / "docs/routing.md").read_text("utf-8")
RECIPE = re.search(r"## Upgrading without downtime.*?```sh\n(.*?)```", PAGE, re.S)[1]


def test_each_server_is_replaced_and_no_reply_fails_or_changes(single):
    body, stop = chat("sampled", "upgrade"), threading.Event()
    right = stream(single, body)
    with routed(2) as fleet, contextlib.ExitStack() as stack:

        def ask_on():
            while not stop.wait(0.1):
                assert stream(fleet.front, body) == right

        client = stack.enter_context(ThreadPoolExecutor(1)).submit(ask_on)
        stack.callback(stop.set)
        for name, old in fleet.servers.items():
            script = RECIPE.replace("http://router:8000", fleet.front.url).replace("a:8000", name)
            script = re.sub(r"# Now stop.*", "echo; echo stopping; read", script)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            shell = subprocess.Popen(["bash", "-ec", script], env=os.environ | ENV | {"no_proxy": "*"}, **pipes)
            stack.enter_context(shell)
            stack.callback(shell.kill)
            assert "stopping\n" in shell.stdout
            old.process.terminate()
            assert old.process.wait(60) == 0
            new = stack.enter_context(serving(port=old.port, ready=None))
            shell.communicate("\n", timeout=120)
            assert shell.returncode == 0
            fleet.front.wait_until(lambda new=new: stream(fleet.front, body).engines == [name_of(new)])
        stop.set()
        client.result()
