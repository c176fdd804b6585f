"""The torch backend on the CPU device: everything but the Triton kernels and CUDA's own calls."""

import numpy as np
import pytest

from baton.backends import create_backend
from baton.backends.step import Draw, Span, Step
from baton.checkpoints import open_checkpoint
from baton.models import load_network
from baton.request.errors import SetupError
from baton.request.generation import Sampling
from tests.support.logits import backend_on_cpu, baton_logits, divergence, executor_for, random_tokens
from tests.support.models import tiny_llama

TOKENS = random_tokens(90)
PAGES = [3, 9, 1, 7, 5, 8]


def fresh(quantize="none"):
    return executor_for(tiny_llama(), backend_on_cpu("torch", quantize))


@pytest.mark.parametrize("quantize", ["none", "int4"])
def test_bits_do_not_depend_on_chunks_or_company(quantize):
    whole = fresh(quantize).logits([Span(TOKENS, 0, PAGES, 90)])
    executor, start = fresh(quantize), 0
    for index, size in enumerate([1, 17, 1, 66, 1, 4]):
        other = Span(random_tokens(3 * index + 1, seed=index), 0, [20], 1)
        rows = executor.logits([other, Span(TOKENS[start : start + size], start, PAGES, size)])[1:]
        assert np.array_equal(rows, whole[start : start + size])
        start += size


def test_a_span_reads_pages_that_a_later_span_of_its_step_fills():
    expected = fresh().logits([Span(TOKENS[:40], 0, PAGES, 1)])
    assert np.array_equal(fresh().logits([Span(TOKENS[32:40], 32, PAGES, 1), Span(TOKENS[:32], 0, PAGES, 0)]), expected)


def test_recorded_decode_steps_equal_direct_ones():
    """The recorder keeps the pass and its buffers, as a CUDA graph does, and counts the replays."""
    replays = []

    def record(run):
        result = run()

        def replay():
            replays.append(len(result))
            return result.copy_(run())

        return replay

    direct, recorded = fresh(), fresh()
    prompts = [Span(TOKENS[index : index + 14], 0, [2 * index, 2 * index + 1], 0) for index in range(5)]
    for executor in (direct, recorded):
        executor.logits(prompts)
    recorded.prepare(record)
    for position, count in enumerate([5, 5, 3, 1], start=14):
        spans = [Span([position], position, prompt.pages, int(i != 1)) for i, prompt in enumerate(prompts[:count])]
        assert np.array_equal(recorded.logits(spans), direct.logits(spans))
    assert replays == [8, 8, 4, 1]


def test_kv_moves_between_caches():
    backend = backend_on_cpu("torch")
    network = load_network(open_checkpoint(tiny_llama()), backend)
    source, target = (backend.cache(network.cache_shape, 4) for _ in range(2))
    expected = backend.executor(network, source, 500).logits([Span(TOKENS[:21], 0, [0, 1], 1)])
    rows = source.read([0, 1], 0, 20)
    assert rows.nbytes == 20 * network.cache_shape.token_bytes
    target.write([2, 3], 0, rows)
    assert np.array_equal(backend.executor(network, target, 500).logits([Span(TOKENS[20:21], 20, [2, 3], 1)]), expected)
    with pytest.raises(ValueError, match="outside"):
        target.read([4], 0, 1)


def test_draws_follow_their_rows_across_chunks_of_logits():
    executor, span = fresh(), Span(TOKENS, 0, PAGES, 80)
    draws = [Draw(Sampling(temperature=0), 0, position) for position in range(80)]
    (results,) = executor.run(Step([Span(TOKENS, 0, PAGES, 80, draws)]))
    assert [token for token, _ in results] == executor.logits([span]).argmax(axis=1).tolist()


@pytest.mark.parametrize(("quantize", "limit"), [("int8", 2e-3), ("int4", 0.2)])
def test_quantized_weights_stay_close(quantize, limit):
    stored, quantized = (
        baton_logits(tiny_llama(), TOKENS, backend_on_cpu("torch", each)) for each in ("none", quantize)
    )
    assert 0 < divergence(stored, quantized) < limit


@pytest.mark.parametrize(
    "span",
    [
        Span([], 0, [0], 0),
        Span([512], 0, [0], 1),
        Span([-1], 0, [0], 1),
        Span([1], 16, [0], 1),
        Span([1], 0, [64], 1),
        Span([1], 0, [0], 2),
        Span([1], 4096, [0] * 257, 1),
    ],
)
def test_bad_spans_never_reach_a_kernel(span):
    with pytest.raises(ValueError, match=r"span|token"):
        fresh().logits([span])


@pytest.mark.parametrize("device", ["cuda:99", "meta", "abacus"])
def test_unusable_device(device):
    with pytest.raises(SetupError, match=device):
        create_backend("torch", device=device)
