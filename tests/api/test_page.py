"""The page, on `baton route` over a `baton serve`, so that an engine can go away for good."""

import json
import re

import pytest

from tests.support.browser import CHROMIUM, browser
from tests.support.models import tiny_llama
from tests.support.servers import running, wait_for

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def servers():
    with (
        running("serve", tiny_llama(), "--threads", 1, "--served-model-name", MARKUP, "--api-key", "k") as engine,
        running("route", "--engine", engine.url, "--api-key", "k") as router,
    ):
        yield engine, router


def test_the_files_need_no_key_and_forbid_all_that_is_foreign(servers):
    for server in servers:
        with server.open("/") as response:
            policy, html = response.getheader("content-security-policy"), response.read().decode()
        assert "default-src 'none'" in policy and "unsafe" not in policy and "*" not in policy
        assert {server.call(f"/{link}")[0] for link in re.findall(r'(?:src|href)="(.*?)"', html)} == {200}
        assert {server.call(f"/page/{name}")[0] for name in ("__init__.py", "..%2Fapp.py")} == {404}
        assert server.call("/fleet")[0] == 401


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
def test_a_session_in_the_browser(servers):
    engine, router = servers
    name = f"127.0.0.1:{engine.port}"
    with browser() as tab:

        def shows(selector, words):
            return wait_for(lambda: any(words in text for text in tab.texts(selector)), what=f"{words} in {selector}")

        tab.open(router.url)
        tab.type("#key", "wrong", enter=True)
        assert shows("#key-problem", "wrong") and not tab.texts(".engine")
        tab.type("#key", "k", enter=True)
        assert shows(".engine .name", name) and shows("#model", MARKUP)
        tab.open(router.url)  # the tab remembers the key
        assert shows(".engine .state", "up") and shows(".engine .cache", "0 in use")

        tab.click("#schema-toggle")
        for schema, complaint in (("{", "not JSON"), ('{"type": "nonsense"}', "nonsense")):
            tab.type("#schema", schema)
            tab.type("#prompt", MARKUP, enter=True)
            assert shows("#problem", complaint) and not tab.texts(".message")
        tab.type("#schema", json.dumps({"const": MARKUP}))
        tab.click("#send")  # the refused message is still in the form
        assert shows(".figures", "tokens")
        assert (tab.texts(".user"), tab.texts(".text"), tab.texts(".route .tag")) == ([MARKUP], [f'"{MARKUP}"'], [name])
        assert not tab.run("document.querySelectorAll('main img, b').length")
        assert shows(".engine.served .totals", "generated")

        tab.call("Emulation.setDeviceMetricsOverride", width=320, height=640, deviceScaleFactor=1, mobile=False)
        assert tab.run("document.documentElement.scrollWidth <= 320")

        # A frozen engine holds the next request, so there is time to stop it.
        engine.workers()["engine-0"].suspend()
        tab.type("#prompt", "Again", enter=True)
        tab.click("#stop")
        assert tab.wait("document.querySelector('#prompt').value === 'Again'") and len(tab.texts(".message")) == 2

        engine.process.kill()
        assert shows(".engine .state", "down") and shows(".summary", "0 of 1 up")
        router.process.kill()
        assert shows("#offline", "cannot be reached") and not tab.complaints
        assert tab.run("try { document.body.innerHTML = '<b>'; 'allowed' } catch { 'refused' }") == "refused"
