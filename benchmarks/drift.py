"""How far each quantization drifts from the float32 `transformers` model, over every position of a text.

    python -m benchmarks.drift TEXT_FILE [MODEL [GGUF_FILE ...]] [--windows 3]

With GGUF files of that model, it measures those, and also llama.cpp on them if llama-cpp-python is installed.
"""

import argparse
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from baton.backends import create_backend
from baton.backends.step import Span
from tests.support.logits import divergence, executor_for, transformers_logits
from tests.support.models import SMOLLM

WINDOW = 512

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("text", type=Path)
parser.add_argument("model", nargs="?", default=SMOLLM)
parser.add_argument("files", nargs="*")
parser.add_argument("--windows", type=int, default=3, help=f"of {WINDOW} tokens")
args = parser.parse_args()
tokens = AutoTokenizer.from_pretrained(args.model).encode(" ".join(args.text.read_text().split()))
windows = [tokens[at : at + WINDOW] for at in range(0, len(tokens), WINDOW)][: args.windows]
references = [transformers_logits(args.model, window) for window in windows]


def report(name, logits_of):
    results = []
    for window, reference in zip(windows, references, strict=True):
        logits = logits_of(window)
        results.append((divergence(reference, logits), np.mean(reference.argmax(-1) == logits.argmax(-1))))
    kl, agreement = np.average(results, axis=0, weights=[len(window) for window in windows])
    print(f"{name}: KL {kl:.3g}, same likeliest token {agreement:.1%}", flush=True)


def baton(model, quantize):
    executor = executor_for(model, create_backend("cpu", quantize))
    return lambda window: executor.logits([Span(window, 0, list(range(32)), len(window))])


def llama_cpp(file):
    from llama_cpp import Llama

    model = Llama(file, n_ctx=WINDOW, logits_all=True, n_threads_batch=1, flash_attn=True, verbose=False)

    def logits_of(window):
        model.reset()
        model.eval(window)
        return model.scores[: len(window)]

    return logits_of


for quantize in () if args.files else ("none", "int8", "int4"):
    report(quantize, baton(args.model, quantize))
for file in args.files:
    report(Path(file).name, baton(file, "none"))
# Last, because llama.cpp shapes AMX's registers only once, and would crash after Baton has reshaped them.
for file in args.files if find_spec("llama_cpp") else ():
    report(f"{Path(file).name} in llama.cpp", llama_cpp(file))
