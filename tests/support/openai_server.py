"""One server of the real default model, which all the tests of a run share."""

import atexit
import contextlib
from functools import cache

import openai

from tests.support.models import SMOLLM
from tests.support.servers import Server, running


@cache
def smollm_server() -> Server:
    """Started on first use and stopped at exit. Leave it serving as you found it."""
    stack = contextlib.ExitStack()
    server = stack.enter_context(running("serve", SMOLLM, "--quantize", "int8", "--context", 2048, "--kv-tokens", 8192))
    atexit.register(_stop_quietly, stack)  # last, so that it runs before tempfile removes the server's folder
    return server


def client_of(server: Server, api_key: str = "none") -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=api_key, max_retries=0, timeout=120)


def _stop_quietly(stack: contextlib.ExitStack) -> None:
    with contextlib.redirect_stdout(None):
        stack.close()
