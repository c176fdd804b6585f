import pytest

from tests.page.upstream import ScriptedUpstream
from tests.support.browser import CHROMIUM, Tab, chromium
from tests.support.servers import running


@pytest.fixture(scope="package")
def browser():
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def upstream():
    with ScriptedUpstream() as upstream:
        yield upstream
        upstream.shutdown()


@pytest.fixture(scope="package")
def router(upstream):
    with running("route", "--upstream", upstream.url, "--max-conns", 2, "--queue", 0) as router:
        yield router


@pytest.fixture
def new_tab(browser):
    """Opens tabs that share their storage, which is empty at first. None may meet an error or a blocked resource."""
    tabs = []

    def new_tab(url):
        tabs.append(tab := Tab(browser))
        if len(tabs) == 1:
            tab.call("Storage.clearDataForOrigin", origin=url, storageTypes="local_storage")
        tab.open(url)
        return tab

    browser.complaints.clear()
    browser.requests.clear()
    yield new_tab
    for tab in tabs:
        tab.close()
    assert not browser.complaints


@pytest.fixture
def tab(new_tab, router, upstream):
    """The page of a router, behind which the test writes the answers."""
    tab = new_tab(router.url)
    tab.shows("#model", "first")
    yield tab
    upstream.reset()
    router.wait_until(lambda: router.call("/fleet")[1]["engines"][0]["permits"] == 0)


@pytest.fixture
def talk(tab, upstream):
    def talk(question, answer):
        tab.type("#prompt", question, enter=True)
        (exchange := upstream.asked()).finish(answer)
        tab.shows(".message:last-child[aria-busy=false] .figures", "7 tokens")
        return exchange

    return talk
