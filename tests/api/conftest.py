import pytest

from baton.api.keys import ApiKey, digest
from baton.api.openai import llm_endpoints
from baton.frontend import Frontends
from tests.api.harness import serving, thinker
from tests.support.models import tiny_llama
from tests.support.servers import running


@pytest.fixture(scope="package")
def tiny():
    """A real server of a random model. Each connection may meet either of its API workers."""
    flags = ["--served-model-name", "tiny", "--context", 2048, "--api-workers", 2, "--log-format", "json"]
    with running("serve", tiny_llama(), "--threads", 1, *flags, ready=lambda server: '"ready"' in server.log) as server:
        yield server


@pytest.fixture(scope="package")
def router():
    return thinker("a")


@pytest.fixture(scope="package")
def site(router):
    """Serves `router`, for the keys "none" and "other"."""
    keys = tuple(ApiKey(digest(name), name, name) for name in ("none", "other"))
    with serving(llm_endpoints(Frontends(router)), keys=keys) as site:
        yield site
