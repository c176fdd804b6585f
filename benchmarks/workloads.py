"""The standard workloads, and the one client that puts them on any OpenAI-compatible server."""

import colorsys
import inspect
import json
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from urllib.request import Request, urlopen

from tests.support.servers import Server


class Workload(NamedTuple):
    clients: int
    requests: int
    prompt_tokens: int  # each request's own
    output_tokens: int
    shared_tokens: int = 0  # before those
    cached: bool = False  # the shared tokens, or the text, are sent once before the clock starts
    text: str = ""  # the whole prompt
    temperature: float = 0.7


_FILE = "\n".join(inspect.getsource(function) for function in (colorsys.rgb_to_hls, colorsys.hls_to_rgb))
_FIRST_LINES = "\n".join(_FILE.splitlines()[:5])
_TO_COPY = f"# colors.py\n{_FILE}\n# An exact copy of it\n{_FIRST_LINES}"
WORKLOADS = {
    "solo": Workload(1, 2, 32, 128),
    "chat": Workload(16, 16, 128, 96),
    "long": Workload(1, 1, 2048, 1),
    "agents": Workload(8, 16, 32, 32, shared_tokens=1024),
    "deep": Workload(1, 2, 4, 96, shared_tokens=4096, cached=True),
    "copy": Workload(1, 1, 0, 192, cached=True, text=_TO_COPY, temperature=0),
}


def random_ids(count: int) -> list[int]:
    return random.choices(range(1000, 30000), k=count)


def complete(
    server: Server, prompt: str | list[int], tokens: int, model: str | None = None, temperature: float = 0.7
) -> None:
    """Streams a reply of exactly that length."""
    sampling = {"temperature": temperature, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
    body = {"prompt": prompt, "max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
    data = json.dumps(body | sampling | ({"model": model} if model else {})).encode()
    with urlopen(Request(f"{server.url}/v1/completions", data, {"content-type": "application/json"})) as reply:
        lines = reply.read().splitlines()
    usage = next(json.loads(line[5:])["usage"] for line in reversed(lines) if b'"usage"' in line)
    assert usage["completion_tokens"] == tokens, lines[-3:]


def tokens_per_second(server: Server, load: Workload, models: Sequence[str | None] = (None,)) -> float:
    """Of output, or of the prompt if there is one token of output. The requests take turns at `models`."""
    shared = random_ids(load.shared_tokens)

    def request(index: int, tokens: int = load.output_tokens) -> None:
        prompt = load.text or shared + random_ids(load.prompt_tokens)
        complete(server, prompt, tokens, models[index % len(models)], load.temperature)

    complete(server, random_ids(32), 4, models[0])
    if load.cached:
        request(0, 1)
    start = time.perf_counter()
    with ThreadPoolExecutor(load.clients) as clients:
        list(clients.map(request, range(load.requests)))
    counted = load.output_tokens if load.output_tokens > 1 else load.prompt_tokens
    return load.requests * counted / (time.perf_counter() - start)
