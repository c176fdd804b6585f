import pytest
from huggingface_hub import constants, hf_api

from tests.checkpoints.hub import Hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """This process and its children see only the stand-in, and have empty caches."""
    with Hub() as server:
        settings = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": 0, "HF_TOKEN": "", "NO_PROXY": "127.0.0.1"}
        settings |= {"HF_HOME": tmp_path / "home", "HF_HUB_CACHE": tmp_path / "hub", "XDG_CACHE_HOME": tmp_path / "xdg"}
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": 1}).items():
            monkeypatch.setenv(name, str(value))
        # The library read its variables when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        yield server
        server.shutdown()
