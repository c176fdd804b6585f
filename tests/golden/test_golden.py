"""Tokens and logprobs, pinned for each weight format. A hash changes only together with the kernel version."""

import hashlib
import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file

from baton.backends.cpu import _core
from baton.request.generation import Sampling
from tests.checkpoints.gguf_files import write_gguf
from tests.engine.conftest import start  # noqa: F401
from tests.engine.harness import prompt_of, request_of
from tests.support.models import tiny_llama_arrays, write_tiny_llama, write_tokenizer

PINNED = json.loads(Path(__file__).with_name("hashes.json").read_text())
GPTQ = Path(__file__).parent.parent / "checkpoints/fixtures"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def stored_as(dtype, **config):
    def write(folder):
        write_tiny_llama(folder, **config)
        arrays = {name: array.astype(dtype) for name, array in tiny_llama_arrays(**config).items()}
        save_file(arrays, folder / "model.safetensors")
        return folder

    return write


def gguf_of(kind):
    def write(folder):
        write_gguf(stored_as(np.float32)(folder), folder / "model.gguf", kind)
        return folder / "model.gguf"

    return write


def gptq(name):
    def write(folder):
        write_tokenizer(shutil.copytree(GPTQ / name, folder, ignore=shutil.ignore_patterns("expected*")))
        return folder

    return write


CASES = {
    "float32": (stored_as(np.float32), "none"),
    "float16": (stored_as(np.float16), "none"),
    "bfloat16": (write_tiny_llama, "none"),
    "int8": (write_tiny_llama, "int8"),
    "int4": (write_tiny_llama, "int4"),
    "gptq-4": (gptq("gptqmodel-4-bit"), "none"),
    "gptq-8": (gptq("gptqmodel-8-bit-v2"), "none"),
    "Q8_0": (gguf_of(Type.Q8_0), "none"),
    "Q4_0": (gguf_of(Type.Q4_0), "none"),
    "yarn": (stored_as(np.float32, rope_scaling=YARN), "none"),
    "llama3": (stored_as(np.float32, rope_scaling=LLAMA3), "none"),
    "window": (
        stored_as(np.float32, architectures=["MistralForCausalLM"], model_type="mistral", sliding_window=40),
        "none",
    ),
}


def digest(engine) -> str:
    info = engine.engine.info
    penalised = Sampling(seed=3, top_k=40, top_p=0.9, min_p=0.01, frequency_penalty=0.5, repetition_penalty=1.3)
    requests = [
        request_of([token % info.vocab_size for token in prompt_of(length, length)], 24, **fields)
        for length, fields in [
            (1, {}),
            (37, {"sampling": Sampling(temperature=0), "prompt_logprobs": True}),
            (min(1200, info.context - 24), {"sampling": penalised}),
        ]
    ]
    answers = [engine.run(request) for request in requests]
    values = [(answer.token_ids, answer.logprobs, answer.prompt_logprobs) for answer in answers]
    return hashlib.sha256(msgspec.msgpack.encode(values)).hexdigest()[:16]


@pytest.mark.parametrize("case", CASES)
def test_the_bits_are_those_of_this_kernel_version(start, tmp_path, case):  # noqa: F811
    write, quantize = CASES[case]
    found = digest(start(model=str(write(tmp_path / "model")), quantize=quantize))
    assert (_core.KERNEL_VERSION, found) == (PINNED["kernel version"], PINNED["hashes"].get(case))


@pytest.mark.parametrize("threads", [2, 7, 32])
def test_any_number_of_threads_has_those_bits(start, tmp_path, threads):  # noqa: F811
    engine = start(model=str(write_tiny_llama(tmp_path / "model")), quantize="int8", threads=threads)
    assert digest(engine) == PINNED["hashes"]["int8"]


@pytest.mark.parametrize("case", ["bfloat16", "int8", "Q4_0"])
def test_every_instruction_set_has_those_bits_and_one_fingerprint(start, tmp_path, monkeypatch, case):  # noqa: F811
    write, quantize = CASES[case]
    model, fingerprints = str(write(tmp_path / "model")), set()
    for name in _core.instruction_sets():
        monkeypatch.setenv("BATON_ISA", name)
        engine = start(model=model, quantize=quantize)
        assert name in engine.engine.info.backend
        assert digest(engine) == PINNED["hashes"][case]
        fingerprints.add(engine.engine.info.fingerprint)
    assert len(fingerprints) == 1
