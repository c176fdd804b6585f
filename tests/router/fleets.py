"""Real fleets of the tiny model, and a client that reads a reply into something comparable."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil

from tests.support.models import tiny_llama
from tests.support.servers import Server, running

KEY = "the cluster key"
ENV = {"BATON_CLUSTER_KEY": KEY}
AUTH = {"Authorization": f"Bearer {KEY}"}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# Small steps, so that a transfer has many chunks and a fault can land between them.
ENGINE_FLAGS = ["--backend", "cpu", "--threads", 1, "--kv-tokens", 16384, "--step-tokens", 32]

SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "pattern": "^[a-z ]{60}$"} for name in ("beginning", "middle", "ending")},
    "required": ["beginning", "middle", "ending"],
    "additionalProperties": False,
}
KINDS = {
    "greedy": {"temperature": 0, "ignore_eos": True},
    "sampled": {"temperature": 1.1, "top_k": 50, "top_p": 0.9, "ignore_eos": True},
    "penalised": {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.3, "ignore_eos": True},
    "two choices": {"n": 2, "ignore_eos": True},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "story", "schema": SCHEMA}}},
    "forced": {"guided_regex": "([a-z]{9}§§§§){30}"},  # each byte of § has one token, so most are forced
    "tool": {
        "tools": [{"type": "function", "function": {"name": "tell", "parameters": SCHEMA}}],
        "tool_choice": "required",
    },
}


def chat(kind: str, topic: object, words: int = 60, max_tokens: int = 48) -> dict[str, Any]:
    """Different topics share no more than the template's opening."""
    messages = [{"role": "user", "content": " ".join([f"{topic} {kind}", *map(str, range(words))])}]
    return {"messages": messages, "seed": 7, "max_tokens": max_tokens, "logprobs": True, "top_logprobs": 2} | KINDS[
        kind
    ]


@dataclass
class Reply:
    """Equal if all that a client can compare is, however the chunks were cut."""

    choices: dict[int, dict[str, Any]] = field(default_factory=dict)
    tokens: int = 0
    fingerprints: set[str] = field(default_factory=set)
    engines: list[str] = field(default_factory=list, compare=False)

    def add(self, chunk: dict[str, Any]) -> None:
        assert "error" not in chunk, chunk
        self.fingerprints.add(chunk["system_fingerprint"])
        self.engines = chunk.get("engines", self.engines)
        self.tokens = (chunk.get("usage") or {}).get("completion_tokens", 0)
        for part in chunk["choices"]:
            choice = self.choices.setdefault(part["index"], {"text": "", "logprobs": [], "finish": None})
            calls = [call["function"] for call in part["delta"].get("tool_calls") or ()]
            choice["text"] += part["delta"].get("content") or ""
            choice["text"] += "".join((call.get("name") or "") + (call.get("arguments") or "") for call in calls)
            choice["logprobs"] += (part.get("logprobs") or {}).get("content") or []
            choice["finish"] = part["finish_reason"] or choice["finish"]


def stream(server: Server, body: dict[str, Any], on_token: Callable[[], object] = lambda: None) -> Reply | None:
    """None if `on_token` returned True, which hangs up."""
    reply = Reply()
    with server.open(CHAT, body | {"stream": True, "stream_options": {"include_usage": True}}) as response:
        assert response.status == 200, response.read()
        for line in response:
            if line.startswith(b"data: [DONE]"):
                assert reply.tokens and all(c["finish"] and c["logprobs"] for c in reply.choices.values())
                return reply
            if line.startswith(b"data: "):
                reply.add(json.loads(line[6:]))
                if any(choice["logprobs"] for choice in reply.choices.values()) and on_token() is True:
                    return None
    raise AssertionError("the stream ended without [DONE]")


@dataclass
class Fleet:
    front: Server
    servers: dict[str, Server] = field(default_factory=dict)  # by engine name; empty if the front has the engines

    def control(self, route: str, **body: object) -> Any:
        status, reply = self.front.call(f"/control/{route}", body, AUTH)
        assert status == 200, reply
        return reply

    def engines(self) -> dict[str, dict[str, Any]]:
        return {engine["name"]: engine for engine in self.front.call("/fleet")[1]["engines"]}

    def total(self, figure: str) -> int:
        return sum(engine["status"][figure] for engine in self.engines().values() if engine["status"])

    def process(self, name: str) -> psutil.Process:
        return self.servers[name].workers()["engine-0"] if self.servers else self.front.workers()[name]

    def wait_until_idle(self, timeout: float = 120) -> None:
        """All are in service, and no request, page, lease or permit is held."""

        def idle(engine: dict[str, Any]) -> bool:
            figures = ("running", "waiting", "leases", "pages_in_use")
            return engine["state"] == "up" and not engine["permits"] and not any(engine["status"][f] for f in figures)

        try:
            self.front.wait_until(lambda: all(map(idle, self.engines().values())), timeout)
        except TimeoutError as error:
            raise AssertionError(f"not idle: {self.engines()}") from error


def serving(*flags: object, seed: int = 0, **options: Any) -> contextlib.AbstractContextManager[Server]:
    return running("serve", tiny_llama(seed), *ENGINE_FLAGS, *flags, **{"env": ENV} | options)


def name_of(server: Server) -> str:
    return f"127.0.0.1:{server.port}"


@contextlib.contextmanager
def routed(count: int, *flags: object) -> Iterator[Fleet]:
    """`baton route` over `count` servers."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serving("--health-timeout", 2, ready=None)) for _ in range(count)]
        urls = [word for server in servers for word in ("--engine", server.url)]
        front = stack.enter_context(running("route", *urls, *flags, env=ENV))
        fleet = Fleet(front, {name_of(server): server for server in servers})
        fleet.wait_until_idle()
        yield fleet
