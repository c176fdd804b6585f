"""Run each of Baton's jobs with the copy that is installed. It needs nothing but the base install and the hub.

python tests/deploy/installed.py
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import baton
from baton.rollouts import connect

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT))

from tests.support.servers import running  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}


def serve() -> str:
    guide = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    with running("serve", MODEL, "--quantize", "int8") as server:
        status, page = server.call("/")
        assert status == 200 and "<html" in page, page
        status, reply = server.call(
            "/v1/chat/completions", {"messages": QUESTION, "temperature": 0, "response_format": guide}
        )
    assert status == 200, reply
    return reply["choices"][0]["message"]["content"]


def in_process() -> str:
    with baton.LLM(MODEL, quantize="int8") as llm:
        return llm.chat(QUESTION, temperature=0, json_schema=SCHEMA)[0].text


def run() -> list[int]:
    with running("run", f"{ROOT}/examples/counter.py:Counter") as server:
        return [json.loads(line) for line in server.call("/predict", {"n": 3})[1].splitlines()]


def rollouts(ids: np.ndarray) -> np.ndarray:
    with running("rollouts", "serve", ready=lambda server: "tcp://" in server.log) as server:
        queue = connect(f"tcp://127.0.0.1:{server.port}")
        queue.put("step", {"ids": ids})
        with queue.take("step", task="train", fields=["ids"], size=len(ids), timeout=60) as batch:
            taken = batch["ids"]
        queue.close()
    return taken


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as elsewhere:
        subprocess.run([Path(sys.executable).with_name("baton"), "--version"], cwd=elsewhere, check=True)
    served = serve()
    assert list(json.loads(served)) == ["city"], served
    assert in_process() == served
    assert run() == [0, 1, 2]
    ids = np.arange(12).reshape(4, 3)
    assert (rollouts(ids) == ids).all()
    assert "torch" not in sys.modules
    print(f"{Path(baton.__file__).parent} works: {served}")
