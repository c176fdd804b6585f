"""Each family through llama.cpp's own converter, and then beside transformers and beside llama-server.

These need LLAMA_CPP_SOURCE, and the last also needs LLAMA_SERVER, which names that program.
"""

import json
import os
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from tests.models.catalog import FAMILIES, FULL, GEMMA3, GEMMA4_EXPERTS, GEMMA4_SHARING, GPT_OSS, MULTIMODAL, SLIDING
from tests.models.converter import convert
from tests.support.llama_cpp import llama_cpp_source
from tests.support.logits import (
    backend_on_cpu,
    baton_logits,
    divergence,
    log_softmax,
    random_tokens,
    save_random_model,
    transformers_logits,
)
from tests.support.models import write_tokenizer
from tests.support.servers import Server, free_port, wait_for

SAME = ["qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma4 with shared KV", "gemma4 with experts", "gpt_oss", "lfm2"]
SAME += ["lfm2_moe", "phi3 with LongRoPE", "smollm3", "granite", "granite 4", "ministral3"]
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 3.0}
TRUNCATED = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": True}
CASES = {name: FAMILIES[name] for name in SAME} | {
    "gemma3": ("gemma3_text", GEMMA3 | LINEAR | {"num_hidden_layers": 6, "layer_types": [*[SLIDING] * 5, FULL]}),
    "gpt_oss with truncation": ("gpt_oss", GPT_OSS | {"rope_parameters": TRUNCATED}),
    "gemma4 with experts and a cap": ("gemma4_text", GEMMA4_EXPERTS | {"final_logit_softcapping": 30.0}),
    "gemma4 with its towers": ("gemma4", MULTIMODAL["gemma4"] | {"text_config": GEMMA4_SHARING}),
    "qwen3_5_moe with its tower": ("qwen3_5_moe", MULTIMODAL["qwen3_5_moe"]),
}
# Unlike transformers, it truncates YaRN whatever a file says, and caps Gemma 4's logits if it says nothing.
OTHERWISE_IN_LLAMA_CPP = ["gpt_oss", "gemma4 with experts"]
TOKENS = random_tokens(75)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    source, root = llama_cpp_source(), tmp_path_factory.mktemp("converted")
    folders = {name: root / str(index) for index, name in enumerate(CASES)}
    for name, (model_type, config) in CASES.items():
        write_tokenizer(save_random_model(folders[name], model_type, **config))
        if model_type == "granitemoehybrid":  # the converter knows only the published files' word
            path = folders[name] / "config.json"
            path.write_text(path.read_text().replace(FULL, "attention"))
    convert(source, {folder: folder.with_suffix(".gguf") for folder in folders.values()})
    return folders


@pytest.mark.parametrize("case", CASES)
def test_a_converted_file_matches_transformers(converted, case):
    found = baton_logits(converted[case].with_suffix(".gguf"), TOKENS, backend_on_cpu("cpu"))
    assert divergence(transformers_logits(converted[case], TOKENS), found) < 1e-4


def llama_server_logprobs(program: str, file: Path, lengths: list[int]) -> np.ndarray:
    port, rows = free_port(), np.full((len(lengths), 259), -np.inf)
    command = [program, "-m", file, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-np", "1", "-c", "256"]
    with subprocess.Popen([*command, "-fa", "off"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(port, process, Path(os.devnull))
            wait_for(server.healthy, what="llama-server")
            for row, length in zip(rows, lengths, strict=True):
                body = {"prompt": TOKENS[:length], "n_predict": 1, "n_probs": len(row), "cache_prompt": False}
                body["grammar"] = 'root ::= "a"'  # it reports nothing for a token that is half a character
                with urllib.request.urlopen(f"{server.url}/completion", json.dumps(body).encode(), 60) as reply:
                    for each in json.load(reply)["completion_probabilities"][0]["top_logprobs"]:
                        row[each["id"]] = each["logprob"]
        finally:
            process.kill()
    return rows


@pytest.mark.parametrize("case", [case for case in CASES if case not in OTHERWISE_IN_LLAMA_CPP and "tower" not in case])
def test_a_converted_file_matches_llama_server(converted, case):
    if not (program := os.environ.get("LLAMA_SERVER")):
        pytest.skip("LLAMA_SERVER does not name llama.cpp's server")
    file, lengths = converted[case].with_suffix(".gguf"), [2, 19, 40, 75]
    found = log_softmax(baton_logits(file, TOKENS, backend_on_cpu("cpu")))[[length - 1 for length in lengths]]
    assert divergence(llama_server_logprobs(program, file, lengths), found) < 1e-4
