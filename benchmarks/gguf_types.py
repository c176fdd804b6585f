"""Every type that llama-quantize writes: Baton's logprobs beside llama.cpp's, on the same file.

python -m benchmarks.gguf_types FOLDER_WITH_LLAMA_PROGRAMS [TYPE ...]

The model is a random Llama whose widths are multiples of 256, so that no tensor falls back to another type.
Both are also compared with the exact model: the file's own weights, decoded and run in float32.
"""

import argparse
import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from baton.checkpoints import open_checkpoint
from baton.checkpoints.footprint import describe_weights
from baton.checkpoints.gguf.blocks import to_floats
from baton.checkpoints.gguf.header import read_header
from baton.checkpoints.weights import Blocks
from tests.checkpoints.gguf_files import finish, write_gguf
from tests.support.logits import backend_on_cpu, baton_logits, divergence, random_tokens, transformers_logits
from tests.support.models import TOKENS, write_tiny_llama
from tests.support.servers import Server, free_port

SIZES = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": TOKENS}
TOKEN_IDS = random_tokens(32, TOKENS)


def types_of(quantize: Path) -> list[str]:
    usage = subprocess.run([quantize, "--help"], capture_output=True, text=True)
    return re.findall(r"^ *\d+ +or +(\w+) *: (?!alias)", usage.stdout + usage.stderr, re.MULTILINE)


def write_importances(model: Path, path: Path) -> None:
    """The narrowest types demand them. All inputs count the same here."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["even"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, entry in read_header(model).tensors.items():
        if len(entry.shape) == 2:
            writer.add_tensor(f"{name}.in_sum2", np.ones((1, entry.shape[1]), np.float32))
            writer.add_tensor(f"{name}.counts", np.ones((1, 1), np.float32))
    finish(writer)


@contextlib.contextmanager
def llama_server(program: Path, model: Path) -> Iterator[Server]:
    port, log_path = free_port(), model.with_suffix(".log")
    with log_path.open("wb") as log:
        flags = ["-m", model, "--host", "127.0.0.1", "--port", str(port), "-c", "256", "-np", "1", "-t", "1"]
        server = Server(port, subprocess.Popen([program, *flags], stdout=log, stderr=log), log_path)
    try:
        server.wait_until(server.healthy)
        yield server
    finally:
        server.process.kill()
        server.process.wait()


def llama_cpp_logprobs(program: Path, model: Path) -> np.ndarray:
    rows = np.full((len(TOKEN_IDS), TOKENS), -100.0)
    with llama_server(program, model) as server:
        for count, row in enumerate(rows, 1):
            # Token 70 is a letter. The server holds back a token that is half a character, and its logprobs too.
            body = {"prompt": TOKEN_IDS[:count], "n_predict": 1, "n_probs": TOKENS, "logit_bias": [[70, 1000]]}
            for each in server.call("/completion", body)[1]["completion_probabilities"][0]["top_logprobs"]:
                row[each["id"]] = each["logprob"]
    return rows


def exact_logits(model: Path, folder: Path) -> np.ndarray:
    decoded = {name: stored.decode(*stored.raw()) for name, stored in open_checkpoint(str(model)).tensors.items()}
    floats = {name: to_floats(w) if isinstance(w, Blocks) else w.astype(np.float32) for name, w in decoded.items()}
    save_file({name: np.ascontiguousarray(array) for name, array in floats.items()}, folder / "model.safetensors")
    return transformers_logits(folder, TOKEN_IDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path)
    parser.add_argument("types", nargs="*")
    given = parser.parse_args()
    quantize, server = given.programs / "llama-quantize", given.programs / "llama-server"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(write_tiny_llama(Path(name), **SIZES))
        source, importances, model = folder / "source.gguf", folder / "imatrix.gguf", folder / "model.gguf"
        write_gguf(folder, source)
        write_importances(source, importances)
        print(
            "| type | KL, llama.cpp to Baton | exact to Baton | exact to llama.cpp | weights |\n|---|---|---|---|---|"
        )
        for kind in given.types or types_of(quantize):
            # The mixed types use MXFP4 only for experts.
            forced = ["--tensor-type", "ffn=mxfp4"] if kind == "MXFP4_MOE" else []
            command = [quantize, "--imatrix", importances, *forced, source, model, kind, "1"]
            subprocess.run(command, check=True, capture_output=True)
            theirs, exact = llama_cpp_logprobs(server, model), exact_logits(model, folder)
            ours = baton_logits(model, TOKEN_IDS, backend_on_cpu("cpu"))
            figures = " | ".join(
                f"{divergence(*pair):.1e}" for pair in ((theirs, ours), (exact, ours), (exact, theirs))
            )
            print(f"| {kind} | {figures} | {describe_weights(open_checkpoint(str(model)), 'none')} |", flush=True)


if __name__ == "__main__":
    main()
