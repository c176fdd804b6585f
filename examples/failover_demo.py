"""Kill an engine in the middle of a guided stream, and get the reply that nobody disturbed, bit for bit.

python examples/failover_demo.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass, field

import psutil

PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z][a-z]{2,10}$"},
        "animal": {"enum": ["cat", "dog", "fish", "hamster", "parrot", "rabbit"]},
        "age": {"type": "integer", "minimum": 1, "maximum": 15},
        "likes": {"type": "string", "pattern": "^[a-z]{2,12}( [a-z]{2,12}){0,4}$"},
    },
    "required": ["name", "animal", "age", "likes"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PET, "minItems": 6, "maxItems": 6}
REQUEST = {
    "messages": [{"role": "user", "content": "Invent six different pets, as JSON."}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "pets", "schema": SCHEMA}},
    "temperature": 0.8,
    "seed": 7,
    "logprobs": True,
    "stream": True,
}
ATTEMPTS = 5  # a very fast model can finish before the signal lands

http = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # the server is on this machine


@dataclass
class Reply:
    text: str = ""
    tokens: list[tuple[list[int], float]] = field(default_factory=list)  # each one's bytes and logprob
    engines: list[str] = field(default_factory=list)
    killed: str = ""


def say(text: str, style: str = "1", end: str = "\n") -> None:
    print(f"\033[{style}m{text}\033[0m" if sys.stdout.isatty() else text, end=end, flush=True)


def stream(url: str, victims: dict[str, psutil.Process] | None = None, kill_at: int = 0) -> Reply:
    """Print the reply as it arrives. With `victims`, kill the one that serves it after `kill_at` tokens."""
    reply = Reply()
    with http.open(f"{url}/v1/chat/completions", json.dumps(REQUEST).encode()) as response:
        serving = response.headers["x-baton-engine"].split(", ")[-1]
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line[6:])
            if "error" in chunk:
                sys.exit(f"\nThe stream failed: {chunk['error']['message']}")
            choice = chunk["choices"][0]
            text = choice["delta"].get("content") or ""
            reply.text += text
            scores = (choice.get("logprobs") or {}).get("content", [])
            reply.tokens += [(score["bytes"], score["logprob"]) for score in scores]
            reply.engines = chunk.get("engines") or reply.engines
            print(text, end="", flush=True)
            if victims and not reply.killed and len(reply.tokens) >= kill_at:
                victims[serving].kill()
                say(f" [kill -9 {serving}] ", "1;31", end="")
                reply.killed = serving
    print()
    return reply


def two_engines(url: str, server: subprocess.Popen) -> dict[str, psutil.Process]:
    """Wait until both are in service, and find their processes, which have their names as an argument."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with http.open(f"{url}/fleet") as response:
            names = [engine["name"] for engine in json.load(response)["engines"] if engine["state"] == "up"]
        children = psutil.Process(server.pid).children()
        found = {name: child for name in names for child in children if name in child.cmdline()}
        if len(found) == 2:
            return found
        time.sleep(0.1)
    sys.exit("The two engines did not come up.")


def demonstrate(url: str, server: subprocess.Popen) -> None:
    say("\n1. A sampled reply under a JSON Schema, undisturbed")
    calm = stream(url)
    say(f"{len(calm.tokens)} tokens from {calm.engines[0]}", "2")
    for _ in range(ATTEMPTS):
        victims = two_engines(url, server)
        say("\n2. The same request, and its engine is killed on the way")
        moved = stream(url, victims, kill_at=len(calm.tokens) // 3)
        say(f"{len(moved.tokens)} tokens from {', then '.join(moved.engines)}", "2")
        if (moved.text, moved.tokens) != (calm.text, calm.tokens):
            sys.exit("\nThe replies differ.")
        if moved.killed in moved.engines[:-1]:
            say(f"\nThe replies are equal: the text, all {len(calm.tokens)} tokens and their logprobs.", "1;32")
            return
        say("The engine had already finished, so that showed nothing.")
        victims[moved.killed].wait()  # until the server has noticed, and starts another
    sys.exit("No kill came in time. Try a larger model.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a chat model: a Hugging Face name, a folder or a .gguf file")
    model = parser.parse_args().model
    say(f"Starting two engines of {model}")
    command = [sys.executable, "-m", "baton", "serve", model, "--engines", "2", "--quantize", "int8"]
    # Spelled out, because BATON_* variables would fill in whatever is left open.
    command += ["--kv-tokens", "4096", "--strategy", "least-conn", "--host", "127.0.0.1", "--port", "0"]
    command += ["--api-key", "", "--log-level", "error", "--log-format", "text"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stdout:
                if ready := re.search(r"ready at (http\S+)", line):
                    return demonstrate(ready[1], server)
            sys.exit("The server did not start.")
        except urllib.error.HTTPError as error:
            sys.exit(f"The server refused: {json.load(error)['error']['message']}")
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            server.terminate()
            server.communicate()


if __name__ == "__main__":
    main()
