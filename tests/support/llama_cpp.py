"""llama.cpp's source, for its converter, real vocabularies and real chat templates. None of it is copied here."""

import os
from pathlib import Path

import pytest


def llama_cpp_source() -> Path:
    """Skips the test unless LLAMA_CPP_SOURCE names the folder."""
    if not (folder := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source")
    return Path(folder)
