"""Bytes and seconds of a sparse weight update beside a full one, after real optimizer steps.

    python -m benchmarks.weight_updates [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--lr 1e-6]

The trainer keeps float32 weights and sends them as bfloat16. Each step's weights go to one server in full and to
another as changes, and the two must then have the same fingerprint. Needs torch and transformers.
"""

import argparse
import contextlib
import json
import os
import secrets
import socket
import statistics
import subprocess
import sys
import time
import urllib.request

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.rollouts import Engines

TEXTS = [f"The farmer sold {number} eggs, and had {30 - number} left for the market." for number in range(1, 30)]
KEY = secrets.token_hex(16)


@contextlib.contextmanager
def server(model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "baton", "serve", model, "--port", str(port), "--kv-tokens", "1024"]
    with subprocess.Popen(
        [*command, "--log-level", "warning"], env={**os.environ, "BATON_CLUSTER_KEY": KEY}
    ) as process:
        try:
            engines = Engines(f"http://127.0.0.1:{port}", KEY)
            while process.poll() is None and not fingerprint(engines):
                time.sleep(0.2)
            yield engines
        finally:
            process.terminate()


def fingerprint(engines):
    request = urllib.request.Request(f"{engines.url}/control/weights", headers={"Authorization": f"Bearer {KEY}"})
    with contextlib.suppress(OSError), urllib.request.urlopen(request) as reply:
        return json.load(reply)["fingerprint"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr, fused=True)
    measured = {"full": [], "sparse": []}
    with server(arguments.model) as full, server(arguments.model) as sparse:
        for step in range(arguments.steps + 1):
            ids = tokenizer(TEXTS[step % len(TEXTS)], return_tensors="pt").input_ids
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            weights = {name: tensor.detach().bfloat16() for name, tensor in model.named_parameters()}
            for (name, own), engines in zip(measured.items(), (full, sparse), strict=True):
                sent, start = engines.bytes_sent, time.perf_counter()
                engines.update_weights(weights, sparse=name == "sparse")
                if step:  # the first sparse update has nothing to differ from
                    own.append((engines.bytes_sent - sent, time.perf_counter() - start))
            assert fingerprint(full) == fingerprint(sparse) is not None
    for name, own in measured.items():
        size, seconds = map(statistics.median, zip(*own, strict=True))
        print(f"{name:<8}{size / 1e6:>10.1f} MB{seconds:>8.2f} s")


if __name__ == "__main__":
    main()
