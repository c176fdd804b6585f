"""What guides cost: a server's tokens per second with and without a JSON Schema, and moving a `Guide`.

python benchmarks/guides.py [serving] [travel] [--rounds N]
"""

import argparse
import json
import pickle
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from baton.guides import Guide
from baton.text.tokenizer import Tokenizer
from baton.wire import decode, encode
from tests.support.models import SMOLLM
from tests.support.servers import Server, running

CLIENTS, TOKENS = 16, 96
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}},
    "required": ["name", "age", "story"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 30}  # so that no reply ends before TOKENS
WORKLOADS = {
    "unguided": {"ignore_eos": True},
    "JSON Schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": PEOPLE}}},
    # With logprobs, a forced token has its logits computed like any other.
    "unguided, logprobs": {"ignore_eos": True, "logprobs": True},
}
WORKLOADS["JSON Schema, logprobs"] = {**WORKLOADS["JSON Schema"], "logprobs": True}


def tokens_per_second(server: Server, fields: dict[str, object], first_seed: int) -> float:
    def chat(seed: int) -> None:
        messages = [{"role": "user", "content": f"{seed}: invent some people, and list them as JSON."}]
        body = {"messages": messages, "max_tokens": TOKENS, "temperature": 0.7, "seed": seed, "stream": True}
        with server.open("/v1/chat/completions", body | fields | {"stream_options": {"include_usage": True}}) as reply:
            *_, usage, _ = (line for line in reply.read().splitlines() if line.startswith(b"data:"))
        assert json.loads(usage.removeprefix(b"data:"))["usage"]["completion_tokens"] == TOKENS

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(chat, range(first_seed, first_seed + CLIENTS)))
    return CLIENTS * TOKENS / (time.perf_counter() - start)


def serving(rounds: int) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in WORKLOADS}
    with running("serve", SMOLLM, "--quantize", "int8", "--log-level", "warning") as server:
        tokens_per_second(server, WORKLOADS["JSON Schema"], 0)  # warm up
        for turn, name in enumerate([*WORKLOADS] * rounds, start=10):
            speeds[name].append(tokens_per_second(server, WORKLOADS[name], 100 * turn))
    for name, each in speeds.items():
        baseline = speeds[name.replace("JSON Schema", "unguided")]
        ratios = sorted(speed / unguided for speed, unguided in zip(each, baseline, strict=True))
        spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{name:<24}{statistics.median(each):6.0f} tokens/s  {spread}")


def milliseconds(work: Callable[[], object], repeats: int = 21) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - start)

    return statistics.median(once() for _ in range(repeats))


def travel() -> None:
    print(f"first guide, with its tokenizer   {milliseconds(lambda: Guide.regex('a', SMOLLM), 1):7.1f} ms")
    text = json.dumps([{"name": f"Ada {age}", "age": age, "story": "She kept a lighthouse."} for age in range(99)])
    token_ids = Tokenizer.load(SMOLLM).encode(text)[:1000]

    def at_token_1000(title: int) -> Guide:
        guide = Guide.json_schema({**PEOPLE, "title": str(title)}, SMOLLM)
        for token_id in token_ids:
            guide.advance(token_id)
        return guide

    guide = at_token_1000(0)
    pickled, frames = pickle.dumps(guide), encode(guide)
    print(f"pickle {len(pickled):,} bytes, wire {sum(map(len, frames)):,} bytes")
    print(f"unpickle to the next mask         {milliseconds(lambda: pickle.loads(pickled).allowed()):7.1f} ms")
    print(f"decode to the next mask           {milliseconds(lambda: decode(frames).allowed()):7.1f} ms")
    # More schemas than the cache holds, so that the early ones must be compiled again.
    evicted = iter([pickle.dumps(at_token_1000(title)) for title in range(1, 90)])
    print(f"unpickle, compile, the next mask  {milliseconds(lambda: pickle.loads(next(evicted)).allowed()):7.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["serving", "travel"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if "travel" in arguments.parts:
        travel()
    if "serving" in arguments.parts:
        serving(arguments.rounds)
