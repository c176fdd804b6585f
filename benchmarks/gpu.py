"""Checks and times the torch backend beside transformers, on random weights. Nothing is downloaded.

    python benchmarks/gpu.py [--quantize int8|int4] [--device cuda:1]
    python benchmarks/gpu.py --tiny --device cpu      # only shows that the script works

The 8B shape needs a card of about 40 GB, for transformers at 64 sequences. Exits with 1 if a check fails.
"""

import argparse
import gc
import statistics
import sys
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from baton.backends.base import PAGE_TOKENS, Draw, Executor, Span
from baton.backends.quantize import quantize
from baton.backends.torch import TorchBackend
from baton.backends.torch.weights import upload_parts
from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.stored import BFLOAT16, Stored
from baton.models import load_network
from baton.request.generation import Sampling

SEQUENCES = 64
CHECKED_LAYERS = 2  # few enough for a float32 reference to fit
CHECKED_TOKENS = 150


@dataclass(frozen=True)
class Shape:
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocab: int
    layers: int
    context: int  # of each decoding sequence
    prompt: int
    steps: int

    def config(self, layers: int) -> LlamaConfig:
        return LlamaConfig(
            vocab_size=self.vocab,
            hidden_size=self.width,
            intermediate_size=self.inner,
            num_hidden_layers=layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            max_position_embeddings=8192,
        )

    @property
    def kv_width(self) -> int:
        return self.width // self.heads * self.kv_heads

    @property
    def layer_weights(self) -> int:
        return self.layers * self.width * (2 * self.width + 2 * self.kv_width + 3 * self.inner)


LLAMA_8B = Shape(4096, 14336, 32, 8, 128256, layers=32, context=256, prompt=2048, steps=32)
TINY = Shape(64, 128, 2, 1, 256, layers=1, context=4, prompt=32, steps=2)


def random_weight(name: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """The same for the same name, so that the two programs never need the card's memory at once."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(shape, generator=generator, device=device)
    return (1 + 0.1 * noise if len(shape) == 1 else noise.div_(shape[1] ** 0.5)).bfloat16()


def as_array(weight: torch.Tensor) -> np.ndarray:
    return weight.view(torch.int16).cpu().numpy().view(BFLOAT16)


def transformers_model(config: LlamaConfig, device: torch.device, dtype: torch.dtype, bits: int | None = None):
    """With `bits`, it gets the weights as Baton rounds them."""
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, values in model.named_parameters():
        weight = random_weight(name, values.shape, device)
        if bits and values.ndim == 2:
            (block,) = upload_parts([quantize(as_array(weight), bits if "_proj" in name else 8)], device)
            weight = block.rows(slice(None))
        values.copy_(weight)
    return model


def baton_executor(config: LlamaConfig, backend: TorchBackend, pages: int) -> Executor:
    def raw(name: str, shape: tuple[int, ...]) -> list[np.ndarray]:
        return [as_array(random_weight(name, shape, backend.device))]

    with torch.device("meta"):
        shapes = {name: tuple(each.shape) for name, each in AutoModelForCausalLM.from_config(config).named_parameters()}
    tensors = {name: Stored(shape, "bfloat16", partial(raw, name, shape)) for name, shape in shapes.items()}
    network = load_network(Checkpoint("random", config.to_dict(), tensors, dict), backend)
    return backend.executor(network, backend.kv_cache(network.kv_shape, pages), network.vocab_size)


def divergence(expected: torch.Tensor, actual: torch.Tensor) -> float:
    p, q = (logits.cpu().double().log_softmax(-1) for logits in (expected, actual))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def verdict(name: str, passed: bool) -> bool:
    print(f"{'ok  ' if passed else 'FAIL'} {name}")
    return passed


def check(shape: Shape, backend: TorchBackend, bits: int | None) -> bool:
    config, device = shape.config(min(shape.layers, CHECKED_LAYERS)), backend.device
    tokens = np.random.default_rng(0).integers(shape.vocab, size=CHECKED_TOKENS).tolist()
    exact, rounded = (
        transformers_model(config, device, dtype, bits)(torch.tensor([tokens], device=device)).logits[0]
        for dtype in (torch.float32, torch.bfloat16)
    )
    pages = list(range(SEQUENCES, SEQUENCES + CHECKED_TOKENS // PAGE_TOKENS + 1))
    executor = baton_executor(config, backend, pages[-1] + 1)
    whole = executor.logits([Span(tokens, 0, pages, len(tokens))])
    ours, theirs = divergence(exact, torch.from_numpy(whole)), divergence(exact, rounded)
    results = [verdict(f"KL from float32 {ours:.6f} (transformers in bfloat16: {theirs:.6f})", ours <= 2 * theirs)]

    def rows(start: int, size: int, company: int) -> np.ndarray:
        others = [Span([page], 0, [page], 1) for page in range(company)]
        chunk = tokens[start : start + size]
        return executor.logits([*others, Span(chunk, start, pages, len(chunk))])[company:]

    for name, size, company in [("chunks of 37", 37, 0), ("decode alone", 1, 0), ("decode among 19", 1, 19)]:
        parts = [rows(start, size, company) for start in range(0, len(tokens), size)]
        results.append(verdict(f"same bits as one prefill: {name}", np.array_equal(np.concatenate(parts), whole)))

    spans = [Span([page], 0, [page], 1) for page in range(SEQUENCES)]
    settings = [Sampling(seed=page, top_p=1 - page % 2 / 10, top_k=page % 3 * 50) for page in range(SEQUENCES)]
    draws = [Draw(sampling, 0, 1, logprobs=5) for sampling in settings]
    alone = [executor.step([span], [draw])[0] for span, draw in zip(spans, draws, strict=True)]
    results.append(
        verdict(f"same samples and logprobs alone as among {SEQUENCES}", executor.step(spans, draws) == alone)
    )
    return all(results)


def seconds(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def time_baton(shape: Shape, backend: TorchBackend) -> list[float]:
    """Seconds for a decode step at 1 and at SEQUENCES sequences, and for a prefill. Greedy sampling is included."""
    each = shape.context // PAGE_TOKENS + 1
    tables = [list(range(index * each, (index + 1) * each)) for index in range(SEQUENCES)]
    prompt_pages = list(range(shape.prompt // PAGE_TOKENS))
    executor = baton_executor(shape.config(shape.layers), backend, max(SEQUENCES * each, len(prompt_pages)))
    tokens = np.random.default_rng(0).integers(shape.vocab, size=shape.prompt).tolist()
    for table in tables:
        executor.step([Span(tokens[: shape.context], 0, table, 0)], [])
    decode = [Span([index], shape.context, table, 1) for index, table in enumerate(tables)]
    greedy = Draw(Sampling(temperature=0), 0, 0)
    return [
        seconds(partial(executor.step, spans, [greedy] * len(spans)), shape.steps, backend.device)
        for spans in (decode[:1], decode, [Span(tokens, 0, prompt_pages, 1)])
    ]


def time_transformers(shape: Shape, device: torch.device) -> list[float]:
    """The same three, in bfloat16 with its default attention and cache."""
    model = transformers_model(shape.config(shape.layers), device, torch.bfloat16)

    def step(tokens: torch.Tensor, cache: object = None) -> object:
        output = model(tokens, None, None, cache, use_cache=True, logits_to_keep=1)  # the cache's keyword has two names
        output.logits.argmax(-1).tolist()
        return output.past_key_values

    def prompts(*size: int) -> torch.Tensor:
        return torch.randint(shape.vocab, size, device=device)

    def decode(count: int) -> float:
        return seconds(partial(step, prompts(count, 1), step(prompts(count, shape.context))), shape.steps, device)

    return [decode(1), decode(SEQUENCES), seconds(partial(step, prompts(1, shape.prompt)), shape.steps, device)]


def limits(shape: Shape, device: torch.device) -> tuple[float, float]:
    """Bytes a second as rated where torch knows it, else as copied; and what torch's own matmul reaches."""
    square = torch.randn(2 * shape.width, 2 * shape.width, device=device, dtype=torch.bfloat16)
    flops = 2 * len(square) ** 3 / seconds(lambda: square @ square, 10, device)
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    rated = 2 * getattr(card, "memory_clock_rate", 0) * 1e3 * getattr(card, "memory_bus_width", 0) / 8
    large = square.repeat(8, 1)
    bandwidth = rated or 2 * large.nbytes / seconds(large.clone, 10, device)
    print(f"{bandwidth / 1e9:.0f} GB/s ({'rated' if rated else 'copied'}), {flops / 1e12:.1f} TFLOP/s in torch.matmul")
    return bandwidth, flops


def report(shape: Shape, backend: TorchBackend, bits: int | None) -> None:
    bandwidth, flops = limits(shape, backend.device)
    theirs = time_transformers(shape, backend.device)
    gc.collect()
    ours = time_baton(shape, backend)
    head = shape.vocab * shape.width
    weight_bytes = shape.layer_weights * (bits or 16) / 8 + head * (1 if bits else 2)  # scales count as overhead
    work = [  # name, sequences, tokens, and the positions that a token attends to
        ("decode, 1 sequence", 1, 1, shape.context),
        (f"decode, {SEQUENCES} sequences", SEQUENCES, SEQUENCES, shape.context),
        (f"prefill, {shape.prompt} tokens", 1, shape.prompt, shape.prompt / 2),
    ]
    print(f"{'':24}{'tokens/s':>10}{'transformers':>14}{'ratio':>8}{'bandwidth':>11}{'arithmetic':>12}")
    for (name, sequences, tokens, seen), baton, peer in zip(work, ours, theirs, strict=True):
        moved = weight_bytes + sequences * seen * shape.layers * shape.kv_width * 4
        operations = 2 * (tokens * (shape.layer_weights + 2 * seen * shape.layers * shape.width) + sequences * head)
        shares = f"{moved / baton / bandwidth:11.0%}{operations / baton / flops:12.0%}"
        print(f"{name:24}{tokens / baton:10.0f}{tokens / peer:14.0f}{peer / baton:7.2f}x{shares}")


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--quantize", choices=["none", "int8", "int4"], default="none")
    parser.add_argument("--tiny", action="store_true", help="a toy shape")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; try --tiny --device cpu")
    shape, bits = TINY if options.tiny else LLAMA_8B, {"int8": 8, "int4": 4}.get(options.quantize)
    backend = TorchBackend(options.quantize, options.device, threads=1 if options.tiny else None)
    print(backend.identity)
    passed = check(shape, backend, bits)
    report(shape, backend, bits)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
