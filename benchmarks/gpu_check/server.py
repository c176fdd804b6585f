"""`baton serve` with two engines on the device: a hand-off, a crowd, a guide, weight updates and a failover."""

import json
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_kit import KIT
from tests.support.models import write_tiny_llama
from tests.support.servers import Server, running

ON_A_CARD = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_hidden_layers": 4}
ON_A_CARD["max_position_embeddings"] = 8192
TEXT = "The lighthouse keeper climbed 112 steps every evening, and wrote the weather in his log. "
CLUSTER_KEY = secrets.token_hex()  # a server without one takes no weight update
SCHEMA = {"type": "object", "properties": {"fog": {"type": "boolean"}}, "required": ["fog"]}


def check(device: str) -> Iterator[dict]:
    on_gpu = device != "cpu"
    request = {"prompt": TEXT * (100 if on_gpu else 4), "seed": 7, "top_p": 0.95, "repetition_penalty": 1.1}
    request |= {"max_tokens": 1000 if on_gpu else 60, "ignore_eos": True, "logprobs": 2}
    with tempfile.TemporaryDirectory() as folder:
        first, second = (_write_model(Path(folder, str(seed)), seed, on_gpu) for seed in range(2))
        flags = ["--backend", "torch", "--device", device, "--kv-tokens", 16384, "--engines", 2]
        flags += ["--strategy", "disaggregated"]
        with running("serve", first, *flags, env={"BATON_CLUSTER_KEY": CLUSTER_KEY}, ready=None) as server:
            try:
                server.wait_until(lambda: server.healthy() and _states(server, "state") == ["up", "up"], timeout=600)
                yield from _checks(server, request, first, second, crowd=64 if on_gpu else 3)
            finally:
                print(server.log)


def _checks(server: Server, request: dict, first: str, second: str, crowd: int) -> Iterator[dict]:
    yield {"name": "/fleet says that both engines are exact", "ok": _states(server, "exact") == [True, True]}
    calm, _ = _stream(server, request)
    server.wait_until(lambda: sum(each["generated_tokens"] for each in _states(server, "status")))
    moved = sum(each["kv_received_tokens"] for each in _states(server, "status"))
    yield {"name": "a hand-off", "ok": moved > 0 and len(calm) == request["max_tokens"], "kv_tokens": moved}

    others = [request | {"prompt": f"{seed} {TEXT}", "seed": seed, "max_tokens": 40} for seed in range(crowd)]
    with ThreadPoolExecutor(crowd + 1) as pool:
        crowded, *_ = pool.map(lambda body: _stream(server, body)[0], [request | {"cache_salt": "new"}, *others])
    yield {"name": f"the same reply among {crowd} others", "ok": crowded == calm}

    guide = {"type": "json_schema", "json_schema": {"name": "log", "schema": SCHEMA | {"additionalProperties": False}}}
    chat = {"messages": [{"role": "user", "content": TEXT}], "response_format": guide, "seed": 7, "max_tokens": 200}
    content = _post(server, "/v1/chat/completions", chat)["choices"][0]["message"]["content"]
    yield {"name": "a reply under a schema", "ok": isinstance(json.loads(content)["fog"], bool)}

    for name, path, same in (
        ("other weights give another reply", second, False),
        ("the first give it again", first, True),
    ):
        _post(server, "/control/weights", {"path": path})
        yield {"name": f"a weight update: {name}", "ok": (_stream(server, request)[0] == calm) == same}

    continued, engines = _stream(server, request, kill=True)
    yield {"name": "a failover", "ok": continued == calm and engines[-1] != engines[0], "killed_then_served": engines}


def _write_model(folder: Path, seed: int, on_gpu: bool) -> str:
    """With the kit's vocabulary, if there is a kit."""
    sizes, vocabulary = ON_A_CARD if on_gpu else {"hidden_size": 64}, KIT / "vocabulary"
    if not vocabulary.exists():
        return write_tiny_llama(folder, seed, **sizes)
    tokens = len(json.loads((vocabulary / "tokenizer.json").read_bytes())["model"]["vocab"])
    write_tiny_llama(folder, seed, vocab_size=tokens, **sizes)
    for file in vocabulary.iterdir():
        shutil.copyfile(file, folder / file.name)
    return str(folder)


def _states(server: Server, field: str) -> list:
    return [engine[field] for engine in server.call("/fleet")[1]["engines"]]


def _post(server: Server, path: str, body: dict) -> dict:
    status, reply = server.call(path, body, {"authorization": f"Bearer {CLUSTER_KEY}"})
    if status != 200:
        raise RuntimeError(f"{path} answered {status}: {reply}")
    return reply


def _stream(server: Server, request: dict, kill: bool = False) -> tuple[list, list[str]]:
    """Each token with its logprob; and the engine that began the reply, and the one that ended it."""
    tokens, workers = [], server.workers()
    with server.open("/v1/completions", request | {"stream": True}) as response:
        if response.status != 200:
            raise RuntimeError(f"a completion was answered {response.status}: {response.read()}")
        began = ended = response.headers["x-baton-engine"].split(", ")[-1]
        for line in response:
            if line.startswith(b"data: {"):
                if "error" in (chunk := json.loads(line[6:])):
                    raise RuntimeError(f"the stream failed: {chunk['error']}")
                if scores := chunk["choices"][0].get("logprobs"):
                    tokens += zip(scores["tokens"], scores["token_logprobs"], strict=True)
                ended = (chunk.get("engines") or [ended])[-1]
                if kill and tokens:
                    workers[began].kill()
                    kill = False
    return tokens, [began, ended]
