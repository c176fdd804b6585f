import tempfile
from pathlib import Path

import pytest

from tests.engine.harness import Driven


@pytest.fixture
def start():
    """Starts engines, and audits their pools afterwards. Those with one `command` share a folder."""
    fleet = []
    with tempfile.TemporaryDirectory() as root:  # short, as socket paths must be

        def start(command: str = "serve", **settings) -> Driven:
            (folder := Path(root) / command).mkdir(exist_ok=True)
            return Driven(folder, fleet, **settings)

        yield start
        for driven in list(fleet):
            driven.stop()
            driven.engine.audit()
