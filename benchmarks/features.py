"""What speculation, adapters and prefixes on disk gain or cost, each beside the same server without it.

python -m benchmarks.features [speculation] [adapters] [disk] [--model M] [--quantize Q] [--rounds N]
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from baton.checkpoints import open_checkpoint
from benchmarks.workloads import WORKLOADS, complete, random_ids, tokens_per_second
from tests.support.models import SMOLLM
from tests.support.servers import running, wait_for

RANK = 16


def compare(name: str, rounds: int, with_it: Callable[[], float], without: Callable[[], float]) -> None:
    pairs = [(round(with_it(), 1), round(without(), 1)) for _ in range(rounds)]
    print(f"{name}: {statistics.median(a / b for a, b in pairs):.2f}x; tokens/s with and without: {pairs}", flush=True)


def speculation(serve: list[str], rounds: int) -> None:
    loads = {name: WORKLOADS[name] for name in ("copy", "chat")}
    loads["solo at temperature 2"] = WORKLOADS["solo"]._replace(temperature=2)  # at 0.7 such a reply often loops
    with running(*serve) as auto, running(*serve, "--speculate", "off") as off:
        for name, load in loads.items():
            compare(f"speculation, {name}", rounds, *(partial(tokens_per_second, each, load) for each in (auto, off)))


def adapters(serve: list[str], rounds: int) -> None:
    """Four of rank 16 on every linear layer, in float32 as PEFT saves them, each with a quarter of the chats."""
    layers = {name: each.shape for name, each in open_checkpoint(serve[1]).tensors.items() if "_proj.weight" in name}
    random, names = np.random.default_rng(0), list("abcd")
    with tempfile.TemporaryDirectory() as root:
        for name in names:
            (folder := Path(root, name)).mkdir()
            (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
            tensors = {
                layer.replace(".weight", f".lora_{side}.weight"): random.standard_normal(shape, np.float32) / 100
                for layer, (rows, columns) in layers.items()
                for side, shape in [("A", (RANK, columns)), ("B", (rows, RANK))]
            }
            save_file(tensors, folder / "adapter_model.safetensors")
        with running(*serve, "--speculate", "off", *(f"--lora={name}={root}/{name}" for name in names)) as server:
            chat = partial(tokens_per_second, server, WORKLOADS["chat"])
            compare("four adapters, chat", rounds, partial(chat, names), partial(chat, [serve[1]]))


def disk(serve: list[str], _: int) -> None:
    prompt, seconds = random_ids(4000), []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            with running(*serve, "--kv-disk", folder) as server:
                start = time.perf_counter()
                complete(server, prompt, 1)
                seconds.append(time.perf_counter() - start)
                wait_for(lambda: len(list(Path(folder).glob("*/*"))) >= len(prompt) // 16, what="the prefix on disk")
    first, restarted = seconds
    print(f"first token of 4,000: {first:.2f} s, and {restarted:.2f} s after a restart: {first / restarted:.0f}x")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speculation, adapters, disk)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--quantize", default="int8")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for part in args.parts:
        parts[part](["serve", args.model, "--quantize", args.quantize], args.rounds)
