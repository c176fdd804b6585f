"""Equal bits, on two layers of the real width, and their distance from transformers."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.quantize import quantize as quantized
from baton.backends.step import UNREAD, Draw, Outcome, Span, Step
from baton.backends.torch.executor import TorchExecutor
from baton.backends.torch.weights import upload_parts
from baton.request.generation import Sampling
from benchmarks.gpu_check.model import ModelShape, open_device, pages_of, random_network, random_weights
from tests.backends.torch.draws import mixed_draws
from tests.support.logits import divergence, random_tokens

LAYERS = 2
COMPANY = (7, 19, 40, 120, 255, 600)  # other sequences: each matmul tile, padded graphs, and a step too large for one


class Bench:
    """One cache, with an executor that has graphs and one that has none. The other sequences have the first pages."""

    def __init__(self, device: str, quantize: str, high: bool = False) -> None:
        self.backend, self.shape = backend, shape = open_device(device, quantize)
        self.company = COMPANY if backend.on_gpu else COMPANY[:2]
        self.network = network = random_network(backend, shape, LAYERS)
        pages = max(self.company) + 2 * len(pages_of(shape.long))
        if high and backend.on_gpu:  # so far that an element's index needs more than 31 bits, if there is room
            room = backend.kv_bytes_available() // 2 // (network.cache_shape.token_bytes * PAGE_TOKENS)
            pages = max(pages, min(pages + 2**31 // (shape.kv_width * PAGE_TOKENS), room))
        self.cache = backend.cache(network.cache_shape, pages)
        self.eager = TorchExecutor(network, self.cache, shape.vocab, backend.kernels)

    def last_rows(self, executor: TorchExecutor, length: int, chunk: int, high: bool = False) -> np.ndarray:
        """Of a text that is computed from its start, in pages that held NaN."""
        text, pages, rows = random_tokens(length, self.shape.vocab), self.pages(length, high), []
        for layer in self.cache.layers:
            layer[:, pages[-1] * PAGE_TOKENS : (pages[0] + 1) * PAGE_TOKENS] = torch.nan
        for start in range(0, length, chunk):
            part = text[start : start + chunk]
            outputs = min(max(start + len(part) - length + self.shape.compared, 0), len(part))
            rows += [*executor.logits([Span(part, start, pages, outputs)])]
        return np.array(rows)

    def decoded(self, executor: TorchExecutor, length: int, company: int, high: bool = False) -> np.ndarray:
        """The same rows again, one a step."""
        text, pages = random_tokens(length, self.shape.vocab), self.pages(length, high)
        others = [Span([page % self.shape.vocab], 0, [page], 0) for page in range(company)]
        steps = ([*others, Span([text[at]], at, pages, 1)] for at in range(length - self.shape.compared, length))
        return np.concatenate([executor.logits(spans) for spans in steps])

    def replies(self, executor: TorchExecutor, streams: int, ahead: bool) -> list[list[Outcome]]:
        """A page of sampled tokens for each stream. Each step is launched before the last is read, or after."""
        tokens, outcomes, last = [each % self.shape.vocab for each in range(streams)], [], None
        for at in range(PAGE_TOKENS):
            draws = [[Draw(Sampling(seed=each), 0, at + 1, logprobs=2)] for each in range(streams)]
            spans = [Span([token], at, [each], 1, draws[each], sequence=each) for each, token in enumerate(tokens)]
            if ahead:
                launched, tokens = executor.launch(Step(spans)), [UNREAD] * streams
                outcomes += [last.wait()[0]] if last else []
                (last := launched).serve()
            else:
                outcomes.append(executor.run(Step(spans)))
                tokens = [token for ((token, _),) in outcomes[-1]]
        return [*outcomes, last.wait()[0]] if last else outcomes

    def pages(self, length: int, high: bool = False) -> list[int]:
        return pages_of(length, self.cache.pages - len(pages_of(length)) if high else max(self.company))[::-1]


def check(device: str, quantize: str = "none") -> Iterator[dict]:
    bench = Bench(device, quantize, high=True)
    backend, shape, eager, whole = bench.backend, bench.shape, bench.eager, bench.backend.step_tokens
    length = shape.short + 40  # on a card, the compared rows lie on both sides of a split
    expected = bench.last_rows(eager, length, whole)
    yield {"name": "the logits are finite", "ok": bool(np.isfinite(expected).all())}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        elsewhere = pool.submit(_in_another_process, device, quantize, length)
        for chunk in (13, 37, 512):
            yield _same(f"chunks of {chunk}", expected, bench.last_rows(eager, length, chunk))
        for company in (0, *bench.company):
            yield _same(f"decoding beside {company}", expected, bench.decoded(eager, length, company))

        graphs = backend.executor(bench.network, bench.cache, shape.vocab)
        if not backend.on_gpu:
            graphs.prepare(lambda run: run)  # the graphs' buffers and padding, with nothing recorded
        yield _same("graphs, chunks of 37", expected, bench.last_rows(graphs, length, 37))
        for company in (0, *bench.company):
            yield _same(f"graphs, decoding beside {company}", expected, bench.decoded(graphs, length, company))
        repeats = [bench.last_rows(graphs, length, whole) for _ in range(shape.repeats)]
        repeats += [bench.decoded(graphs, length, bench.company[1]) for _ in range(shape.repeats)]
        yield _same(f"{len(repeats)} repeats", np.array([expected] * len(repeats)), np.array(repeats))
        yield _same("another process", expected, elsewhere.result())

    top = f"pages up to {bench.cache.pages}"
    yield _same(top, expected, bench.last_rows(graphs, length, whole, high=True))
    bench.cache.write(bench.pages(length), 0, bench.cache.read(bench.pages(length, high=True), 0, length))
    yield _same(f"KV that was moved from {top}", expected, bench.decoded(graphs, length, 0))

    far, long = bench.last_rows(graphs, shape.long, whole), f"{shape.long} tokens"
    for company in (0, bench.company[1]):
        yield _same(f"{long}, decoding beside {company}", far, bench.decoded(graphs, shape.long, company))
    yield _same(f"{long}, chunks of 97, {top}", far, bench.last_rows(graphs, shape.long, 97, high=True))

    draws = mixed_draws(bench.company[1], shape.vocab)
    spans = [Span([page], 0, [page], 1, [draw]) for page, draw in enumerate(draws)]
    alone = [graphs.run(Step([span]))[0] for span in spans]
    yield {"name": "samples and logprobs, alone and in a batch", "ok": graphs.run(Step(spans)) == alone}
    for streams in {1, bench.company[1], bench.company[-1]}:  # on a card, the largest has no graph
        ahead, waited = (bench.replies(graphs, streams, each) for each in (True, False))
        yield {"name": f"{streams} replies, each step launched before the last has ended", "ok": ahead == waited}
    differing = backend.self_check(bench.network)
    yield {"name": "the start-up self-check", "ok": not differing, "differing": differing}

    del bench, eager, graphs  # their memory is for transformers
    exact, rounded = _transformers_rows(shape, backend.device, quantize, random_tokens(length, shape.vocab))
    ours, theirs = divergence(exact, expected), divergence(exact, rounded)
    yield {"name": "KL from float32", "ok": ours <= 2 * theirs, "baton": ours, "transformers_in_bfloat16": theirs}


def _in_another_process(device: str, quantize: str, length: int) -> np.ndarray:
    bench = Bench(device, quantize)
    return bench.last_rows(bench.eager, length, bench.backend.step_tokens)


def _same(name: str, expected: np.ndarray, actual: np.ndarray) -> dict:
    if np.array_equal(expected, actual):
        return {"name": name, "ok": True}
    gap = str(np.abs(expected - actual).max())  # as text, since JSON has no NaN
    return {"name": name, "ok": False, "share_that_differs": float((expected != actual).mean()), "largest_gap": gap}


@torch.no_grad()
def _transformers_rows(shape: ModelShape, device: torch.device, quantize: str, text: list[int]) -> Iterator[np.ndarray]:
    """In float32 and in bfloat16, with the weights as Baton rounds them."""
    from transformers import AutoConfig, AutoModelForCausalLM

    weights = {}
    for name, array in random_weights(shape, LAYERS, device).items():
        if quantize != "none" and array.ndim == 2:
            array = quantized(array, 4 if quantize == "int4" and "_proj" in name else 8)
        weights[name] = upload_parts([array], device)[0].rows(slice(None))
    for dtype in (torch.float32, torch.bfloat16):
        with device:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape.config(LAYERS)), dtype=dtype).eval()
        model.load_state_dict(weights)
        logits = model(torch.tensor([text], device=device), logits_to_keep=shape.compared).logits
        yield logits[0].float().cpu().numpy()
