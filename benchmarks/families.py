"""A DeltaNet model and an expert model beside llama.cpp's server. Both servers get the same GGUF file.

python -m benchmarks.families LLAMA_CPP_SOURCE LLAMA_CPP_BIN FOLDER [--type Q4_0] [--models M ...] [--only WORKLOAD ...]

The models have the widths of published ones, a few layers, a smaller vocabulary to match, and random weights, so
tokens spread evenly over the experts. Their files are written to FOLDER once; the expert model needs 10 GB for that.
"""

import argparse
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.versus import llama_cpp
from benchmarks.workloads import Workload, tokens_per_second
from tests.models.converter import convert
from tests.models.invented import write_invented
from tests.support.servers import running

# Each ends in a DeltaNet. Baton skips a last attention layer for most of a prompt, which would flatter a short model.
LINEAR, FULL = "linear_attention", "full_attention"
SHARED = {"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 4096, "linear_num_key_heads": 16}
MODELS = {
    "deltanet": {  # Qwen3.5-0.8B has 24 such layers
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "num_hidden_layers": 4,
        "layer_types": [LINEAR, LINEAR, FULL, LINEAR],
        "vocab_size": 40960,
        "tie_word_embeddings": True,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "linear_num_value_heads": 16,
    },
    "experts": {  # Qwen3.5-35B-A3B has 40
        "model_type": "qwen3_5_moe_text",
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "num_hidden_layers": 3,
        "layer_types": [LINEAR, FULL, LINEAR],
        "vocab_size": 30720,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}
WORKLOADS = {
    "solo": Workload(1, 1, 32, 128),
    "long": Workload(1, 1, 2048, 1),
    "chat": Workload(16, 16, 64, 48),
}


def model_file(args: argparse.Namespace, name: str) -> Path:
    file = Path(args.folder, f"{name}-{args.type}.gguf")
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=args.folder) as work:
            folder, wide, done = (Path(work, each) for each in ("model", "wide.gguf", "done.gguf"))
            convert(args.source, {write_invented(folder, SHARED | MODELS[name]): wide}, "MOSTLY_F16")
            subprocess.run([args.programs / "llama-quantize", wide, done, args.type], check=True, capture_output=True)
            done.rename(file)
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("source", "programs", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--type", default="Q4_0")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3, help="0 only writes the files")
    args = parser.parse_args()
    for model in args.models:
        file = model_file(args, model)
        ours: dict[str, list[float]] = {name: [] for name in args.only}
        theirs: dict[str, list[float]] = {name: [] for name in args.only}
        for _ in range(args.rounds):
            with running("serve", file, "--speculate", "off") as server:  # a random model loops, which a drafter likes
                for name in args.only:
                    ours[name].append(round(tokens_per_second(server, WORKLOADS[name]), 1))
            for name in args.only:
                with llama_cpp(str(args.programs / "llama-server"), str(file), name) as server:
                    theirs[name].append(round(tokens_per_second(server, WORKLOADS[name]), 1))
        for name in args.only if args.rounds else ():
            pairs = list(zip(ours[name], theirs[name], strict=True))
            ratio = statistics.median(baton / llama for baton, llama in pairs)
            print(f"{model} {args.type} {name}: {ratio:.2f}x; tokens/s of Baton and llama.cpp: {pairs}", flush=True)


if __name__ == "__main__":
    main()
