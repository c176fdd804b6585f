import pytest

from tests.support.models import tiny_llama
from tests.support.servers import running


@pytest.fixture(scope="package")
def tiny():
    """A real server of a random model. Each connection may meet either of its API workers."""
    flags = ["--served-model-name", "tiny", "--context", 2048, "--api-workers", 2, "--log-format", "json"]
    with running("serve", tiny_llama(), "--threads", 1, *flags, ready=lambda server: '"ready"' in server.log) as server:
        yield server
