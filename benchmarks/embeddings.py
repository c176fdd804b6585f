"""Embeddings a second over HTTP, beside sentence-transformers and ONNX Runtime in this process; and whether they agree.

    pip install sentence-transformers onnxruntime
    python -m benchmarks.embeddings speed [--quantize int8] [--rounds 3]
    python -m benchmarks.embeddings agreement [--quantize int8] [MODEL ...]

The texts are the sentences and paragraphs of Python's own reference, which every installation has. The peers sort
them by length and take 32 at a time, as sentence-transformers does. All three tokenize within the measured time.
"""

import argparse
import base64
import random
import re
import statistics
import time
from pydoc_data.topics import topics

import numpy as np
import psutil

from tests.support.servers import Server, running

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MODELS = [MINILM, "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
THREADS = psutil.cpu_count(logical=True)
ODD_TEXTS = ["", " padded  \n", "Ünïcödé, 你好, привет 🙂", "[SEP] in the text", "far too long " * 400]


def texts() -> dict[str, list[str]]:
    paragraphs = sorted({" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")})
    sentences = sorted(
        {each for paragraph in paragraphs for each in re.findall(r"[A-Z][a-z][^.]{30,160}\.", paragraph)}
    )
    draw = random.Random(0)
    return {
        "sentences": draw.sample(sentences, 256),
        "paragraphs": draw.sample([paragraph for paragraph in paragraphs if 400 < len(paragraph) < 1000], 64),
    }


def embed(server: Server, batch: list[str]) -> np.ndarray:
    status, reply = server.call("/v1/embeddings", {"input": batch, "encoding_format": "base64", "truncate": True})
    assert status == 200, reply
    return np.stack([np.frombuffer(base64.b64decode(entry["embedding"]), "<f4") for entry in reply["data"]])


def onnx_runtime():
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download(MINILM_ONNX, "onnx/model.onnx"), settings)
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()

    def encode(batch: list[str]) -> np.ndarray:
        order, vectors = sorted(range(len(batch)), key=lambda index: -len(batch[index])), []
        for start in range(0, len(order), 32):
            encodings = tokenizer.encode_batch([batch[index] for index in order[start : start + 32]])
            ids, mask = (
                np.array([each.ids for each in encodings]),
                np.array([each.attention_mask for each in encodings]),
            )
            (hidden,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            sums = np.einsum("btd,bt->bd", hidden, mask.astype(np.float32))
            vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return np.concatenate(vectors)[np.argsort(order)]

    return encode


def least_cosine(ours: np.ndarray, theirs: np.ndarray) -> float:
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    return float(((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min())


def speed(quantize: str, rounds: int) -> None:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    with running("serve", MINILM, "--quantize", quantize, "--log-level", "error") as server:
        runners = {
            "sentence-transformers": SentenceTransformer(MINILM, device="cpu").encode,
            "ONNX Runtime": onnx_runtime(),
            "Baton": lambda batch: embed(server, batch),
        }
        print("| texts | runner | texts a second, median (range) | least cosine with sentence-transformers |")
        print("|---|---|---|---|")
        sets = texts()
        for name, batch, size in [
            *((name, batch, len(batch)) for name, batch in sets.items()),
            ("one at a time", sets["sentences"][:48], 1),
        ]:
            rates, results = {runner: [] for runner in runners}, {}
            for _ in range(rounds + 1):  # the first warms up
                for runner, encode in runners.items():
                    time.sleep(0.2)  # until the last one's threads have stopped spinning
                    start = time.perf_counter()
                    results[runner] = np.concatenate(
                        [encode(batch[at : at + size]) for at in range(0, len(batch), size)]
                    )
                    rates[runner].append(len(batch) / (time.perf_counter() - start))
            for runner, (_, *measured) in rates.items():
                cosine = least_cosine(results[runner], results["sentence-transformers"])
                spread = f"{statistics.median(measured):.0f} ({min(measured):.0f} to {max(measured):.0f})"
                print(f"| {name} | {runner} | {spread} | {cosine:.7f} |", flush=True)


def agreement(quantize: str, models: list[str]) -> None:
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    sets = texts()
    batch = [*sets["sentences"][:40], *sets["paragraphs"][:5], *ODD_TEXTS]
    for model in models:
        with running("serve", model, "--quantize", quantize, "--log-level", "error") as server:
            if server.call("/v1/models")[1]["data"][0]["task"] == "embed":
                cosine = least_cosine(embed(server, batch), SentenceTransformer(model, device="cpu").encode(batch))
                print(f"{model}: the least cosine over {len(batch)} texts is {cosine:.7f}", flush=True)
                continue
            reference, equal, error = CrossEncoder(model, device="cpu"), 0, 0.0
            queries = ["How are exceptions handled?", "What is a class attribute?", "format a number", *batch[:2]]
            for query in queries:
                logits = reference.predict([(query, text) for text in batch], activation_fn=torch.nn.Identity())
                results = server.call("/v1/rerank", {"query": query, "documents": batch, "truncate": True})[1][
                    "results"
                ]
                order, scores = ([result[key] for result in results] for key in ("index", "relevance_score"))
                equal += order == np.argsort(-logits, kind="stable").tolist()
                error = max(error, np.abs(np.log(scores) - np.log1p(-np.array(scores)) - logits[order]).max())
            rankings = f"{equal} of {len(queries)} rankings of {len(batch)} texts are equal"
            print(f"{model}: {rankings}; logits differ by at most {error:.1e}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "agreement"])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_intermixed_args()
    if options.what == "speed":
        speed(options.quantize, options.rounds)
    else:
        agreement(options.quantize, options.models)
