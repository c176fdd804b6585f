"""Each operation against plain numpy, on awkward sizes: on every instruction set that runs here, and on PyTorch."""

from dataclasses import replace
from itertools import pairwise
from math import erf

import numpy as np
import pytest
from msgspec import structs

from baton.backends import ops
from baton.backends.cpu import CpuBackend, _core
from baton.backends.network import LowRank, Network
from baton.backends.step import PageCopy, Span, StateCopy, Step
from tests.support.logits import backend_on_cpu

PAGES = np.random.default_rng(0).permutation(60).tolist()


@pytest.fixture(params=[*_core.instruction_sets(), "torch"])
def backend(request, monkeypatch):
    if request.param == "torch":
        return backend_on_cpu("torch")
    monkeypatch.setenv("BATON_ISA", request.param)
    return CpuBackend(threads=3)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def prepare(backend, x, layer):
    """Token i is row i of `x`. All that is not yet written holds NaN."""
    network = Network(layer(ops.Embed(backend.table(x, exact=True))), None, len(x))
    cache = backend.cache(network.cache_shape, 64, 3)
    cache.write(range(64), 0, np.full((64 * 16, cache.token_bytes), 255, np.uint8))
    for state in range(3 if cache.state_bytes else 0):
        cache.write_state(state, 0, np.full(cache.state_bytes, 255, np.uint8))
    return backend.executor(network, cache, 1), cache


def span(begin, end, pages=PAGES, state=1, **fields):
    return Span(list(range(begin, end)), begin, pages, end - begin, state=state, **fields)


def apply(backend, x, layer, *other_cuts):
    """The result, which must not depend on how the rows are cut into spans."""

    def run(cuts):
        executor, _ = prepare(backend, x, layer)
        return np.concatenate([executor.logits([span(*cut)]) for cut in pairwise(cuts)])

    whole = run([*range(0, len(x), backend.step_tokens), len(x)])
    for cuts in (range(len(x) + 1), *other_cuts):
        np.testing.assert_array_equal(whole, run(cuts))
    return whole


def rms_norm(x, weight, epsilon):
    return x / np.sqrt(np.mean(np.float64(x) ** 2, axis=-1, keepdims=True) + epsilon) * weight


@pytest.mark.parametrize("width", [2, 15, 50, 577])
def test_norms(backend, width):
    x, weight, bias = 3 * normal(9, 2 * width) + 1, normal(width), normal(width, seed=1)
    heads = x.reshape(-1, width)
    rms = apply(backend, x, lambda x: ops.Norm(x, weight, 1e-5))
    np.testing.assert_allclose(rms.reshape(heads.shape), rms_norm(heads, weight, 1e-5), atol=1e-5)
    layer = apply(backend, x, lambda x: ops.Norm(x, weight, 1e-5, bias))
    expected = rms_norm(heads - heads.mean(1, keepdims=True), weight, 1e-5) + bias
    np.testing.assert_allclose(layer.reshape(heads.shape), expected, atol=1e-4)


FUNCTIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(erf)(x / np.sqrt(2))) / 2,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "tanh": np.tanh,
}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations(backend, function):
    x = normal(6, 42) * np.float32([[0], [0.01], [1], [5], [50], [500]])
    expected = FUNCTIONS[function](np.float64(x))
    np.testing.assert_allclose(apply(backend, x, lambda x: ops.Activate(x, function)), expected, rtol=1e-5, atol=2e-6)
    gated = apply(backend, x, lambda x: ops.Activate(x, function, gated=True))
    np.testing.assert_allclose(gated, expected[:, :21] * x[:, 21:], rtol=1e-5, atol=1e-4)


def test_elementwise_operations(backend):
    x, factors = normal(5, 37), normal(18)

    def layer(x):
        left, right = ops.Slice(x, 0, 18), ops.Slice(x, 18, 36)
        mixed = ops.Add(ops.Multiply(left, right), ops.Scale(left, factors))
        return ops.Scale(ops.Multiply(mixed, ops.Slice(x, 36, 37)), np.float32([3]))

    np.testing.assert_array_equal(
        apply(backend, x, layer), (x[:, :18] * x[:, 18:36] + x[:, :18] * factors) * x[:, 36:] * 3
    )


def test_a_residual_may_be_read_again(backend):
    x, weight = normal(3, 8), normal(8, 8)
    result = apply(backend, x, lambda x: ops.Add(ops.Linear(x, backend.matrix([weight]), x), x))
    np.testing.assert_allclose(result, x @ weight.T + 2 * x, atol=1e-5)


def test_rope_is_within_rounding_of_libm_at_far_positions():
    backend, frequencies = CpuBackend(threads=1), np.float32(1e6 ** -np.linspace(0, 1, 40))
    network = Network(ops.Rope(frequencies), None, 1 << 24)
    executor = backend.executor(network, backend.cache(network.cache_shape, 1), 1)
    for start in (0, 130_000, (1 << 24) - 500):
        angles = np.float64(np.arange(start, start + 500, dtype=np.float32)[:, None] * frequencies)
        expected = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        np.testing.assert_allclose(
            executor.logits([Span([0] * 500, start, [], 500)]), expected, rtol=6.1e-8, atol=1e-14
        )


def plain_attention(x, layer, queries=None):
    count, heads = len(x), layer.heads
    q, k, v = np.split(
        x.reshape(count, -1, layer.head_size).astype(np.float64), [heads, heads + layer.kv_heads], axis=1
    )
    q, v = q if queries is None else queries.reshape(q.shape), k if layer.value_is_key else v
    norms = layer.query_norm, layer.key_norm, layer.value_norm
    q, k, v = (
        x if norm is None else rms_norm(x, norm, layer.norm_epsilon) for x, norm in zip((q, k, v), norms, strict=True)
    )
    if layer.rope:
        half = layer.rope.width // 2
        turn = layer.rope.gain * np.exp(1j * np.arange(count)[:, None, None] * layer.rope.frequencies)
        turned = [((x[..., :half] + 1j * x[..., half : 2 * half]) * turn, x[..., 2 * half :]) for x in (q, k)]
        q, k = (np.concatenate([x.real, x.imag, rest], axis=-1) for x, rest in turned)
    k, v = (np.repeat(x.astype(np.float16), heads // layer.kv_heads, axis=1).astype(np.float64) for x in (k, v))
    age = np.arange(count)[:, None] - np.arange(count)
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * layer.scale
    scores = np.tanh(scores / layer.soft_cap) * layer.soft_cap if layer.soft_cap else scores
    weights = np.where((age >= 0) & (age < (layer.window or count)) | (not layer.causal), np.exp(scores), 0)
    totals = weights.sum(-1, keepdims=True) + (0 if layer.sinks is None else np.exp(layer.sinks)[:, None, None])
    return (weights / totals @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(count, -1)


def attention(heads, kv_heads, size, **fields):
    layer = ops.Attend(ops.Operation(), heads, kv_heads, size, size**-0.5, **fields)
    return layer, (heads + (2 - layer.value_is_key) * kv_heads) * size


def rope(pairs):
    return ops.Rope(np.float32(1e4 ** -np.linspace(0, 1, pairs)), gain=1.1)


def norms(size):
    return {"query_norm": normal(size), "key_norm": normal(size, seed=1), "norm_epsilon": 1e-6}


LAYERS = {
    "least": attention(1, 1, 2),
    "grouped": attention(9, 3, 64, rope=rope(32), **norms(64)),
    "window": attention(7, 1, 40, rope=rope(20), window=37, **norms(40)),
    "window over segments": attention(2, 2, 32, window=270, sinks=normal(2)),
    "window of one": attention(4, 2, 80, window=1, rope=rope(40)),
    "all else": attention(4, 2, 24, rope=rope(3), soft_cap=2.0, value_is_key=True, value_norm=normal(24), **norms(24)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_attention_is_right_and_the_same_however_it_is_cut(backend, name):
    (layer, width), count = LAYERS[name], 601 if isinstance(backend, CpuBackend) else 301
    x = normal(count, width)
    cuts = [cut for cut in (0, 1, 17, 127, 129, 250, 262, 370, 498, 520) if cut < count]
    result = apply(backend, x, lambda x: replace(layer, x=x), [*cuts, count])
    np.testing.assert_allclose(result, plain_attention(x, layer), atol=4e-3)


@pytest.mark.parametrize("window", [None, 20])
def test_a_layer_reads_another_layers_keys_and_values(backend, window):
    layer, width = attention(4, 2, 16, rope=rope(8), window=window)
    x = normal(70, width)

    def both(x):
        first = replace(layer, x=x)
        return replace(layer, x=first, shares=first)

    result = apply(backend, x, both)
    np.testing.assert_allclose(result, plain_attention(x, layer, plain_attention(x, layer)), atol=3e-3)
    executor, cache = prepare(backend, x, both)
    assert cache.token_bytes == (0 if window else 2 * 2 * 16 * 2)
    np.testing.assert_array_equal(executor.logits([structs.replace(span(0, 70), outputs=2)]), result[-2:])


def test_replies_that_share_a_prefix_get_the_bits_that_they_get_alone(backend):
    (layer, width), common = LAYERS["grouped"], 528
    executor, _ = prepare(backend, normal(560, width), lambda x: replace(layer, x=x))
    for start in range(0, common, 88):
        executor.logits([structs.replace(span(start, start + 88), outputs=1)])
    spans = [Span([7 * own] * own, common, [*PAGES[: common // 16], 59 + own], own) for own in (1, 2, 3, 4)]
    np.testing.assert_array_equal(executor.logits(spans), np.concatenate([executor.logits([each]) for each in spans]))


def test_a_nan_reaches_no_earlier_row(backend):
    layer, width = attention(2, 1, 16)
    x = normal(30, width)
    clean = apply(backend, x, lambda x: replace(layer, x=x))
    x[20, -1] = np.nan
    result = apply(backend, x, lambda x: replace(layer, x=x))
    np.testing.assert_array_equal(result[:20], clean[:20])
    assert np.isnan(result[20:]).any(axis=1).all()


@pytest.mark.parametrize("how", ["mean", "first"])
def test_an_encoder_sees_its_whole_text_and_no_other(backend, how):
    layer, width = attention(3, 3, 20, causal=False)
    x = normal(290, width)
    executor, _ = prepare(backend, x, lambda x: ops.Pool(replace(layer, x=x), how))
    texts = [structs.replace(span(0, length), outputs=1) for length in (1, 290, 17)]
    together = executor.logits(texts)
    np.testing.assert_array_equal(together, np.concatenate([executor.logits([text]) for text in texts]))
    for vector, text in zip(together, texts, strict=True):
        rows = plain_attention(x[: len(text.tokens)], layer)
        np.testing.assert_allclose(vector, rows.mean(0) if how == "mean" else rows[0], atol=2e-3)


def test_convolution(backend):
    x, weights, bias = normal(11, 600), normal(4, 600), normal(600)
    padded = np.concatenate([np.zeros((3, 600)), x])
    expected = bias + sum(padded[tap : tap + 11] * weights[tap] for tap in range(4))
    result = apply(backend, x, lambda x: ops.Convolve(x, weights, bias), [0, 2, 7, 11])
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_pages_and_states_move_as_bytes_and_as_copies(backend):
    (full, width), taps = attention(2, 1, 20), normal(3, 80)

    def layers(x):
        x = ops.Convolve(x, taps)
        return ops.Add(replace(full, x=x), replace(full, x=x, window=9))

    (source, kept), (target, cache) = (prepare(backend, normal(40, width), layers) for _ in range(2))
    source.run(Step([span(0, 21)], after=[StateCopy(1, 2, 21), PageCopy(PAGES[1], 63)]))
    cache.write([5, 6], 0, kept.read(PAGES, 0, 3))
    cache.write([5, 6], 3, kept.read(PAGES, 3, 21))
    for begin in range(0, cache.state_bytes, 999):
        cache.write_state(0, begin, kept.read_state(1, begin, min(begin + 999, cache.state_bytes)))
    expected = source.logits([span(21, 30)])
    np.testing.assert_array_equal(target.logits([span(21, 30, [5, 6], state=0)]), expected)
    np.testing.assert_array_equal(source.logits([span(21, 30, [PAGES[0], 63], state=2)]), expected)
    with pytest.raises(ValueError, match="outside"):
        cache.read([64], 0, 1)
    with pytest.raises(ValueError, match="outside"):
        cache.read_state(-1, 0, 1)


def test_each_row_gets_its_own_adapter(backend):
    x, weight = normal(40, 33), normal(50, 33)
    executor, _ = prepare(backend, x, lambda x: ops.Linear(x, backend.matrix([weight])))
    expected = {"": x @ weight.T}
    for seed, name in enumerate("ab"):
        down, up = normal(4, 33, seed=seed), normal(20, 4, seed=seed)
        executor.add_adapter(name, {1: [LowRank(30 * seed, backend.table(down), backend.table(up))]})
        expected[name] = expected[""].copy()
        expected[name][:, 30 * seed : 30 * seed + 20] += x @ down.T @ up.T
    spans = [span(0, 30, adapter="a"), span(0, 3), span(5, 9, adapter="b"), span(30, 40, adapter="a")]
    for each, together in zip(spans, executor.run(Step(spans)), strict=True):
        np.testing.assert_array_equal(together, executor.logits([each]))
        np.testing.assert_allclose(together, expected[each.adapter][each.tokens], atol=1e-4)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Span([4], 0, [0], 1, state=0), "token id"),
        (Span([-1], 0, [0], 1, state=0), "token id"),
        (Span([0], 0, [64], 1, state=0), "page is outside"),
        (Span([0], 16, [0], 1, state=0), "too few pages"),
        (Span([0], -1, [0], 1, state=0), "position"),
        (Span([0], 2**31 - 1, [0], 1, state=0), "position"),
        (Span([0], 0, [0], 2, state=0), "outputs"),
        (Span([0], 0, [0], 1, state=3), "state is outside"),
        (Span([0] * 400, 0, PAGES, 1, state=0), "too long"),
        (Span([0], 0, [0], 1, state=0, adapter="none"), "no such adapter"),
    ],
)
def test_the_core_refuses_bad_spans(bad, message):
    layer, width = attention(1, 1, 4)
    executor, _ = prepare(
        CpuBackend(), normal(4, width), lambda x: ops.Add(replace(layer, x=x), replace(layer, x=x, window=5))
    )
    with pytest.raises(ValueError, match=message):
        executor.logits([bad])


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda x: ops.Norm(x, normal(7), 0), "as wide"),
        (lambda x: ops.Attend(x, 5, 1, 2, 1.0), "does not match"),
        (lambda x: ops.Slice(x, 3, 9), "outside its input"),
        (lambda x: ops.Add(x, ops.Slice(x, 0, 2)), "equally wide"),
        (lambda x: ops.Activate(x, "relu"), "no such activation"),
        (lambda x: ops.Norm(x, "text", 0), "wrong type"),
        (lambda x: ops.OnRows(x), "no operation OnRows"),
    ],
)
def test_the_core_refuses_operations_that_do_not_fit(layer, message):
    with pytest.raises(ValueError, match=message):
        prepare(CpuBackend(), normal(4, 8), layer)
