"""The heaviest requests that the limits allow, and some just past them, for `benchmarks.neighbours`."""

import gzip
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
WORDS = "time year people way day man thing woman life child world school state family student group".split()  # noqa: SIM905


@dataclass(frozen=True)
class Heavy:
    """`body` takes a function that scales a full size, so that the same request can be made at a tenth of it."""

    name: str
    path: str
    body: Callable[[Callable[[int], int]], dict[str, Any]]
    model: str = "chat"
    copies: int = 1  # sent at once, each with other words
    headers: dict[str, str] = field(default_factory=dict)

    def encoded(self, scale: float) -> bytes:
        body = {"model": self.model, **self.body(lambda full: max(1, round(full * scale)))}
        data = json.dumps(body, separators=(",", ":")).encode()
        return gzip.compress(data, 1) if self.headers else data


def words(count: int) -> str:
    """One token each, and never a cached prefix."""
    return " ".join(random.choices(WORDS, k=count))


def chat(**fields: Any) -> dict[str, Any]:
    return {"messages": HELLO, "max_tokens": 4, **fields}


def schema(properties: int) -> dict[str, Any]:
    tag = random.randrange(10**6)
    return {"type": "object", "properties": {f"p{tag}_{n}": {"type": "string"} for n in range(properties)}}


def turns(count: int) -> list[dict[str, Any]]:
    return [{"role": ("user", "assistant")[n % 2], "content": "a"} for n in range(count | 1)]


def called(arguments: str) -> dict[str, Any]:
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}]}


def used_tool(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": arguments}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "done"}]},
    ]


def response_format(properties: int) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema(properties)}}


HEAVY = [
    Heavy("15 MB of unknown fields", CHAT, lambda s: chat() | {f"{n:x}_": 0 for n in range(s(1_400_000))}),
    Heavy("390,000 unknown fields", CHAT, lambda s: chat() | {f"{n:032x}": 0 for n in range(s(390_000))}),
    Heavy("1,900,000 large floats", CHAT, lambda s: chat(other=[1e300] * s(1_900_000))),
    Heavy("390,000 lists, zipped", CHAT, lambda s: chat(x=[[0]] * s(390_000)), headers={"content-encoding": "gzip"}),
    Heavy("a message of 15 MB", CHAT, lambda s: chat(messages=[{"role": "user", "content": "é\n" * s(1_900_000)}])),
    Heavy("15 MB with half emoji", CHAT, lambda s: chat(other="\ud83d" * s(2_500_000))),
    Heavy("60,000 messages", CHAT, lambda s: chat(messages=turns(s(60_000)))),
    Heavy("25 over-long prompts", TEXT, lambda s: {"prompt": [words(s(100_000))] * 25}),
    Heavy("1,024 prompts of 1,900 ids", TEXT, lambda s: {"prompt": [[n + 9] * 1900 for n in range(s(1024))]}),
    Heavy("a prompt of 8,000 tokens", TEXT, lambda s: {"prompt": words(s(8000)), "max_tokens": 1}),
    Heavy("3 prompts of 7,000 tokens", TEXT, lambda s: {"prompt": words(s(7000)), "max_tokens": 1}, copies=3),
    Heavy("128 choices after 4,000 tokens", TEXT, lambda s: {"prompt": words(s(4000)), "n": s(128), "max_tokens": 8}),
    Heavy("1,024 choices", TEXT, lambda s: {"prompt": ["Once"] * 8, "n": s(128), "max_tokens": 4, "logprobs": 20}),
    Heavy(
        "0.5 MB of logit_bias, 1,024 choices",
        TEXT,
        lambda s: {"prompt": ["a"] * 8, "n": s(128), "max_tokens": 2, "logit_bias": dict.fromkeys(range(s(49_000)), 1)},
    ),
    Heavy(
        "echo with 20 logprobs, 128 choices",
        TEXT,
        lambda s: {"prompt": words(s(300)), "n": s(128), "max_tokens": 1, "echo": True, "logprobs": 20},
    ),
    Heavy(
        "echo of 8,000,000 values",
        TEXT,
        lambda s: {"prompt": words(2900), "n": s(128), "max_tokens": 1, "echo": True, "logprobs": 20},
    ),
    Heavy(
        "prompt_logprobs of a chat, 128 choices",
        CHAT,
        lambda s: chat(messages=[{"role": "user", "content": words(300)}], n=s(128), prompt_logprobs=20),
    ),
    Heavy(
        "a cache_salt and a user of 7 MB, 128 choices",
        CHAT,
        lambda s: chat(cache_salt="s" * s(7_000_000), user="u" * s(7_000_000), n=128),
    ),
    Heavy(
        "32 long stop strings, 1,024 streams",
        TEXT,
        lambda s: {"prompt": ["a"] * 8, "n": s(128), "stream": True, "stop": [words(80)[:256] for _ in range(32)]},
    ),
    Heavy(
        "ambiguous grammar, 256 choices",
        TEXT,
        lambda s: {
            "prompt": ["a", "b"],
            "n": s(128),
            "max_tokens": 64,
            "structured_outputs": {"grammar": "start: t\nt: t t | /./"},
        },
    ),
    Heavy("4 schemas of 10,000 properties", CHAT, lambda s: chat(response_format=response_format(s(10_000))), copies=4),
    Heavy("a choice of 100,000 strings", CHAT, lambda s: chat(guided_choice=[words(3) for _ in range(s(100_000))])),
    Heavy(
        "128 tools",
        CHAT,
        lambda s: chat(
            tools=[{"type": "function", "function": {"name": f"f{n}", "parameters": schema(1)}} for n in range(s(128))],
            tool_choice="required",
        ),
    ),
    Heavy("tokenize 2 MB", "/tokenize", lambda s: {"prompt": words(s(320_000)), "return_token_strs": True}),
    Heavy("tokenize one word of 2 MB", "/tokenize", lambda s: {"prompt": "ab" * s(990_000)}),
    Heavy("detokenize 1,900,000 ids", "/detokenize", lambda s: {"tokens": [1234] * s(1_900_000)}),
    Heavy("Responses: 60,000 items", "/v1/responses", lambda s: {"input": turns(s(60_000)), "max_output_tokens": 4}),
    Heavy(
        "Responses: 15 MB to store and to repeat in a stream",
        "/v1/responses",
        lambda s: {
            "input": "Hello",
            "max_output_tokens": 4,
            "stream": True,
            "metadata": {f"{n}": "m" * 100 for n in range(s(130_000))},
        },
    ),
    Heavy(
        "Responses: 40,000 tools",
        "/v1/responses",
        lambda s: {"input": "Hello", "tools": [{"type": "function", "name": f"f{n}"} for n in range(s(40_000))]},
    ),
    Heavy(
        "Messages: a call with 1,900,000 values",
        "/v1/messages",
        lambda s: chat(messages=[*HELLO, *used_tool({"values": [15] * s(1_900_000)})]),
    ),
    Heavy(
        "earlier calls with 2 MB of lists",
        CHAT,
        lambda s: chat(messages=[*HELLO, called(f"[{'[],' * s(660_000)}0]"), *HELLO]),
    ),
    Heavy(
        "a schema of 1,900,000 numbers",
        CHAT,
        lambda s: chat(guided_json={"enum": [1.2345678912345e-300] * s(50_000) + [15] * s(1_850_000)}),
    ),
    Heavy("Messages: 60,000 turns", "/v1/messages", lambda s: chat(messages=turns(s(60_000)))),
    Heavy(
        "count the tokens of 2 MB",
        "/v1/messages/count_tokens",
        lambda s: {"messages": [{"role": "user", "content": words(s(320_000))}]},
    ),
    Heavy("embed 2,048 texts", "/v1/embeddings", lambda s: {"input": [words(4) for _ in range(s(2048))]}, "embed"),
    Heavy(
        "embed 2,048 texts of 7 kB, truncated",
        "/v1/embeddings",
        lambda s: {"input": [words(1200) for _ in range(s(2048))], "truncate": True},
        "embed",
    ),
    Heavy(
        "rerank 2,048 long documents",
        "/v1/rerank",
        lambda s: {"query": words(8), "documents": [words(400) for _ in range(s(2048))]},
        "rerank",
    ),
]
