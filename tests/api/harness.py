"""The real HTTP server in a thread of this process, and a router that says what a test tells it to."""

import asyncio
import contextlib
import http.client
import json
import random
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import anthropic
import openai
import uvloop
from msgspec.structs import replace

from baton.api.app import create_app
from baton.api.endpoint import Endpoint
from baton.api.server import serve
from baton.api.settings import HttpSettings
from baton.checkpoints import read_text_files
from baton.request.commands import EngineInfo
from baton.request.events import Event, Logprob, Started, Tokens
from baton.request.generation import Request
from baton.router import RouterSettings
from baton.text.tokenizer import Tokenizer
from tests.support.models import EOS_ID, TOKENS, tiny_llama


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.data)

    @property
    def error(self) -> dict[str, Any]:
        assert self.json["error"].keys() == {"message", "type", "param", "code"}
        return self.json["error"]


@dataclass
class Site:
    port: int
    stop: Callable[[], None]

    def send(self, method: str, path: str, body: Any = None, **headers: str) -> Reply:
        """A dict goes as JSON. Underscores in a header's name stand for hyphens."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(method, path, data, {name.replace("_", "-"): value for name, value in headers.items()})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def connect(self, first_bytes: bytes) -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(first_bytes)
        return connection

    def client(self, key: str = "none", strict: bool = False) -> openai.OpenAI:
        """A `strict` one refuses replies that do not fit its types."""
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, _strict_response_validation=strict)

    def anthropic(self, key: str = "none") -> anthropic.Anthropic:
        url = f"http://127.0.0.1:{self.port}"
        return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


@contextlib.contextmanager
def serving(endpoints: Sequence[Endpoint], **settings: Any) -> Iterator[Site]:
    http_settings, loop, stop = HttpSettings(**settings), uvloop.new_event_loop(), asyncio.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        site = Site(listener.getsockname()[1], lambda: loop.call_soon_threadsafe(stop.set))
        served = serve(create_app(endpoints, http_settings), [listener], http_settings, stop)
        thread = threading.Thread(target=loop.run_until_complete, args=[served])
        thread.start()
        try:
            yield site
        finally:
            site.stop()
            thread.join()
            loop.close()


class ScriptedRouter:
    """For what no real model does on demand. `script` gets a call's requests and yields lists of events."""

    healthy = True
    settings = RouterSettings()
    script: Callable[[Sequence[Request]], AsyncIterator[list[Event]]]

    def __init__(self, *names: str) -> None:
        self.models = {name: engine_info(name) for name in names}
        self.generations: list[ScriptedGeneration] = []

    def generate(self, requests: Sequence[Request], lease: str | None = None) -> "ScriptedGeneration":
        self.generations.append(ScriptedGeneration(requests, self.script(requests)))
        return self.generations[-1]

    def last_prompt(self) -> str:
        return Tokenizer.load(tiny_llama()).decode(self.generations[-1].requests[0].prompt, skip_special=False)

    async def metrics(self) -> list[Any]:
        return []


class ScriptedGeneration:
    def __init__(self, requests: Sequence[Request], events: AsyncIterator[list[Event]]) -> None:
        self.requests, self.engines, self.cancelled, self.closed = requests, ["engine-0"], [], False
        self._events = events

    async def __anext__(self) -> list[Event]:
        return await anext(self._events)

    def cancel(self, request_id: str) -> None:
        self.cancelled.append(request_id)

    def close(self) -> None:
        self.closed = True


def started(request, fingerprint="fp", version=0):
    return Started(request.id, "engine-0", fingerprint, version, 0)


def says(text, seed=0, finish="stop"):
    """Every choice says `text`, the last choice first, in runs of ids of random lengths."""
    spoken = Tokenizer.load(tiny_llama()).encode(text) + [EOS_ID] * (finish == "stop")

    async def script(requests):
        draw = random.Random(seed)
        for request in reversed(requests):
            prompt_scores = [Logprob(-1.0, [])] * (len(request.prompt) - 1) if request.prompt_logprobs else None
            yield [replace(started(request), prompt_logprobs=prompt_scores)]
            ids = spoken
            while ids:
                size = draw.choice([1, 1, 2, 5, 60])
                run, ids = ids[:size], ids[size:]
                scores = None if request.logprobs is None else [Logprob(-1.0, [(each, -1.0)]) for each in run]
                yield [Tokens(request.id, run, scores, None if ids else finish)]

    return script


def spelled(*calls):
    """Calls as the tiny model's template has them written."""
    return "\n".join(f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>' for name, text in calls)


def thinker(*names):
    """A router whose models' templates know of reasoning, and print it."""
    router = ScriptedRouter(*names)
    for info in router.models.values():
        thought = "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
        content = "{{ message['content'] }}"
        files = info.files | {
            "chat_template.jinja": info.files["chat_template.jinja"].replace(content, thought + content)
        }
        router.models[info.model] = replace(info, files=files, context=4096, kv_tokens=4096)
    return router


def engine_info(model: str) -> EngineInfo:
    return EngineInfo(
        name="engine-0",
        model=model,
        role="both",
        fingerprint="fp",
        weight_version=0,
        backend="script",
        context=1024,
        kv_tokens=1024,
        vocab_size=TOKENS,
        eos_token_ids=[EOS_ID],
        files=read_text_files(tiny_llama()),
    )
