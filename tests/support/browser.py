"""Drive headless Chromium over its DevTools pipe, which needs no driver and no further package."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

from tests.support.servers import wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = [
    *("--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run"),
    *("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--log-level=3", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]


class Tab:
    def __init__(self, pipe: socket.socket) -> None:
        self.complaints: list[Any] = []  # uncaught exceptions, and what the Content-Security-Policy blocked
        self._pipe, self._unread, self._ids, self._session = pipe, b"", itertools.count(1), {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Runtime.enable")
        self.call("Log.enable")

    def call(self, method: str, **params: Any) -> Any:
        number = next(self._ids)
        self._pipe.sendall(json.dumps({"id": number, "method": method, "params": params, **self._session}).encode())
        self._pipe.sendall(b"\0")
        while (message := self._receive()).get("id") != number:
            event = message.get("params", {})
            if "exceptionDetails" in event or event.get("entry", {}).get("source") == "security":
                self.complaints.append(event)
        assert "error" not in message, message
        return message["result"]

    def open(self, url: str) -> None:
        self.run("window.isOld = true")
        self.call("Page.navigate", url=url)
        self.wait("!window.isOld && document.readyState === 'complete'")

    def run(self, script: str) -> Any:
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply["exceptionDetails"]
        return reply["result"].get("value")

    def wait(self, script: str) -> Any:
        return wait_for(lambda: self.run(script), what=script)

    def texts(self, selector: str) -> list[str]:
        """Of the elements that can be seen."""
        found = f"[...document.querySelectorAll({selector!r})].filter(node => node.checkVisibility())"
        return self.run(f"{found}.map(node => node.textContent)")

    def click(self, selector: str) -> None:
        wait_for(lambda: self.texts(selector), what=selector)
        self.run(f"document.querySelector({selector!r}).click()")

    def type(self, selector: str, text: str, enter: bool = False) -> None:
        wait_for(lambda: self.texts(selector), what=selector)
        self.run(f"{{ const field = document.querySelector({selector!r}); field.value = ''; field.focus() }}")
        self.call("Input.insertText", text=text)
        if enter:
            self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def _receive(self) -> dict[str, Any]:
        while b"\0" not in self._unread:
            data = self._pipe.recv(1 << 20)
            assert data, "Chromium has exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@contextlib.contextmanager
def browser() -> Iterator[Tab]:
    ours, theirs = socket.socketpair()
    ours.settimeout(120)
    with ours, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        with theirs:  # Chromium reads descriptor 3 and writes 4
            command = ["sh", "-c", 'exec "$@" 3<&0 4<&0', "sh", CHROMIUM, *_FLAGS, f"--user-data-dir={profile}"]
            process = subprocess.Popen(command, stdin=theirs, env=os.environ | {"TMPDIR": profile}, process_group=0)
        try:
            yield Tab(ours)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
