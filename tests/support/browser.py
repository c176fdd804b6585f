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
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.support.servers import wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = [
    *("--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run"),
    *("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--log-level=3", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    "--blink-settings=primaryHoverType=2,availableHoverTypes=2,primaryPointerType=4,availablePointerTypes=4",  # a mouse
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]


_KEY_CODES = {"Enter": 13, "Escape": 27, "Tab": 9}


class Browser:
    def __init__(self, pipe: socket.socket) -> None:
        self.complaints: list[Any] = []  # uncaught exceptions, and what the Content-Security-Policy blocked
        self.requests: list[str] = []  # every address that a tab has asked for
        self.loads: Counter[str] = Counter()  # by session
        self._pipe, self._unread, self._ids = pipe, b"", itertools.count(1)

    def call(self, method: str, session: dict[str, str] | None = None, **params: Any) -> Any:
        number = next(self._ids)
        message = {"id": number, "method": method, "params": params, **(session or {})}
        self._pipe.sendall(json.dumps(message).encode() + b"\0")
        while (message := self._receive()).get("id") != number:
            event = message.get("params", {})
            if "exceptionDetails" in event or event.get("entry", {}).get("source") == "security":
                self.complaints.append(event)
            if message.get("method") == "Network.requestWillBeSent":
                self.requests.append(event["request"]["url"])
            if message.get("method") == "Page.loadEventFired":
                self.loads[message["sessionId"]] += 1
        assert "error" not in message, message
        return message["result"]

    def count_loads(self, session: str) -> int:
        self.call("Browser.getVersion")  # events are read on the way to a reply
        return self.loads[session]

    def _receive(self) -> dict[str, Any]:
        while b"\0" not in self._unread:
            data = self._pipe.recv(1 << 20)
            assert data, "Chromium has exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


class Tab:
    """Clicks and keys are real input, so they reach only what a user could reach."""

    def __init__(self, browser: Browser) -> None:
        self.browser = browser
        self._target = browser.call("Target.createTarget", url="about:blank")
        self._session = browser.call("Target.attachToTarget", **self._target, flatten=True)
        for domain in ("Runtime", "Log", "Network", "Page"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(1400, 800)

    def call(self, method: str, **params: Any) -> Any:
        return self.browser.call(method, self._session, **params)

    def close(self) -> None:
        self.browser.call("Target.closeTarget", **self._target)

    def resize(self, width: int, height: int, phone: bool = False, scale: float = 1) -> None:
        size = {"width": width, "height": height, "deviceScaleFactor": scale}
        self.call("Emulation.setDeviceMetricsOverride", **size, mobile=phone)
        if phone:
            self.call("Emulation.setTouchEmulationEnabled", enabled=True)

    def open(self, url: str | None = None) -> None:
        """With no URL, reload."""
        loads = self.browser.loads[self._session["sessionId"]]
        self.call("Page.navigate", url=url) if url else self.call("Page.reload")
        wait_for(lambda: self.browser.count_loads(self._session["sessionId"]) > loads, what="the page to load")

    def run(self, script: str) -> Any:
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply["exceptionDetails"]
        return reply["result"].get("value")

    def wait(self, script: str) -> Any:
        return wait_for(lambda: self.run(script), what=script)

    def texts(self, selector: str) -> list[str]:
        """Of the elements that can be seen."""
        return self.run(f"{_visible(selector)}.map(node => node.textContent)")

    def shows(self, selector: str, words: str = "") -> None:
        """Wait until it does."""
        wait_for(lambda: any(words in text for text in self.texts(selector)), what=f"{words!r} in {selector}")

    def value(self, selector: str) -> str:
        return self.run(f"document.querySelector({selector!r}).value")

    def place(self, selector: str) -> dict[str, float]:
        """The middle of the last match, once nothing covers it."""
        return self.wait(f"""{{
            const node = {_visible(selector)}.at(-1);
            node?.scrollIntoView({{block: "nearest"}});
            const box = node?.getBoundingClientRect();
            const point = box && {{x: box.x + box.width / 2, y: box.y + box.height / 2}};
            point && node.contains(document.elementFromPoint(point.x, point.y)) && point
        }}""")

    def click(self, selector: str, times: int = 1) -> None:
        point = self.place(selector)
        for count, kind in itertools.product(range(1, times + 1), ("mousePressed", "mouseReleased")):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=count, **point)

    def type(self, selector: str, text: str, enter: bool = False) -> None:
        """In place of what the field holds."""
        self.shows(selector)
        self.run(f"{{ const field = {_visible(selector)}.at(-1); field.focus(); field.select() }}")
        self.call("Input.insertText", text=text)
        if enter:
            self.press("Enter")

    def press(self, key: str, shift: bool = False) -> None:
        event = {"key": key, "windowsVirtualKeyCode": _KEY_CODES[key], "modifiers": 8 * shift}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def choose_file(self, selector: str, path: Path) -> None:
        field = self.call("Runtime.evaluate", expression=f"document.querySelector({selector!r})")["result"]
        self.call("DOM.setFileInputFiles", files=[str(path)], objectId=field["objectId"])


def _visible(selector: str) -> str:
    return f"[...document.querySelectorAll({selector!r})].filter(n => n.checkVisibility({{visibilityProperty: true}}))"


@contextlib.contextmanager
def chromium(preferences: dict[str, Any] | None = None) -> Iterator[Browser]:
    ours, theirs = socket.socketpair()
    ours.settimeout(120)
    with ours, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        Path(profile, "Default").mkdir()
        Path(profile, "Default", "Preferences").write_text(json.dumps(preferences or {}))
        with theirs:  # Chromium reads descriptor 3 and writes 4
            command = ["sh", "-c", 'exec "$@" 3<&0 4<&0', "sh", CHROMIUM, *_FLAGS, f"--user-data-dir={profile}"]
            process = subprocess.Popen(command, stdin=theirs, env=os.environ | {"TMPDIR": profile}, process_group=0)
        try:
            yield Browser(ours)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
