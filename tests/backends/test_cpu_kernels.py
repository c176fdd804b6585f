"""Each kernel against plain numpy, on awkward sizes, for every instruction set that this processor runs."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest

from baton.backends.base import PAGE_TOKENS, Span
from baton.backends.cpu import CpuBackend, _core
from baton.backends.ops import Attention, KVShape, Network, Rope
from baton.backends.quantize import quantize
from baton.checkpoints.weights import Quantized


@pytest.fixture(params=_core.instruction_sets())
def backend(request, monkeypatch):
    monkeypatch.setenv("BATON_ISA", request.param)
    return CpuBackend(threads=3)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def executor_for(backend, x, layer, width, cache=None):
    """Token i is row i of `x`, and the logits are what `layer` makes of it."""
    table = backend.table(x, exact=True)
    head = backend.table(np.eye(width, dtype=np.float32), exact=True)
    network = Network(lambda ops: layer(ops, ops.embed(table)), head, KVShape(1, 1, 2), width, len(x))
    return backend.executor(network, cache or backend.kv_cache(network.kv_shape, 64), width)


def span(begin, end, pages=range(64), outputs=None):
    return Span(list(range(begin, end)), begin, list(pages), end - begin if outputs is None else outputs)


def apply(backend, x, layer, width):
    executor = executor_for(backend, x, layer, width)
    together = executor.logits([span(0, len(x))])
    alone = np.concatenate([executor.logits([span(row, row + 1)]) for row in range(len(x))])
    np.testing.assert_array_equal(together, alone)
    return together


def expand(weight):
    scales, zeros = (part.astype(np.float64)[:, weight.groups] for part in (weight.scales, weight.zeros))
    return scales * (weight.values - zeros)


def random_quantized(rows, columns, bits, group, shuffled=False):
    rng = np.random.default_rng([rows, columns, bits, group])
    groups = (np.arange(columns) // group).astype(np.int32)
    shape = (rows, groups[-1] + 1)
    return Quantized(
        bits,
        rng.integers(0, 2**bits, (rows, columns), dtype=np.uint8),
        (rng.uniform(-1, 1, shape) / 2**bits).astype(np.float16),
        rng.integers(0, 2**bits + 1, shape).astype(np.float16),
        rng.permutation(groups) if shuffled else groups,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 1, 1), (5, 17, 33), (13, 47, 95), (131, 33, 1031)])
def test_float_matmul(backend, dtype, tokens, rows, columns):
    x, weight, bias = normal(tokens, columns), normal(rows, columns, seed=1).astype(dtype), normal(rows)
    matrix = backend.matrix([weight], bias)
    result = apply(backend, x, lambda ops, x: ops.linear(x, matrix), rows)
    np.testing.assert_allclose(result, x @ weight.astype(np.float64).T + bias, atol=3e-4)


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 2e-4), (4, 2e-2)])
@pytest.mark.parametrize(("group", "shuffled"), [(32, False), (16, False), (48, True), (128, True), (1000, False)])
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(3, 5, 7), (29, 35, 290)])
def test_quantized_matmul_and_lookup(backend, bits, tolerance, group, shuffled, tokens, rows, columns):
    x, weight = normal(tokens, columns), random_quantized(rows, columns, bits, group, shuffled)
    matrix, expected = backend.matrix([weight]), x @ expand(weight).T
    result = apply(backend, x, lambda ops, x: ops.linear(x, matrix), rows)
    np.testing.assert_allclose(result, expected, atol=tolerance * np.abs(expected).max())
    table = backend.table(weight)
    looked_up = apply(backend, x[: min(rows, tokens)], lambda ops, _: ops.embed(table), columns)
    np.testing.assert_allclose(looked_up, expand(weight)[: len(looked_up)], rtol=1e-6)


@pytest.mark.parametrize("bits", [4, 8])
def test_integer_sums_do_not_overflow(backend, bits):
    ones = np.ones((16, 8), np.float16)
    weight = Quantized(
        bits, np.full((16, 256), 2**bits - 1, np.uint8), ones, 0 * ones, np.arange(256, dtype="i4") // 32
    )
    matrix, x = backend.matrix([weight]), np.repeat(np.float32([[1], [-1], [0]]), 256, axis=1)
    result = apply(backend, x, lambda ops, x: ops.linear(x, matrix), 16)
    np.testing.assert_allclose(result, x @ expand(weight).T, rtol=1e-6)


def test_parts_of_different_formats_share_a_matrix_and_a_residual(backend):
    x, floats, symmetric = normal(7, 40), normal(9, 40), quantize(normal(20, 40), 8)
    zeroed = random_quantized(11, 40, 8, 8, shuffled=True)
    matrix = backend.matrix([floats, symmetric, zeroed], normal(40))
    expected = x @ np.concatenate([floats, expand(symmetric), expand(zeroed)]).T + normal(40) + x
    np.testing.assert_allclose(apply(backend, x, lambda ops, x: ops.linear(x, matrix, x), 40), expected, atol=2e-3)


def test_int8_quantization_is_within_half_a_step():
    weight = normal(19, 75)
    result = quantize(weight, 8)
    assert np.all(np.abs(expand(result) - weight) <= 0.501 * result.scales[:, result.groups].astype(np.float64))


def test_the_int4_search_beats_rounding_between_minimum_and_maximum():
    weight = normal(301, 32)
    low, step = weight.min(1, keepdims=True), np.ptp(weight, axis=1, keepdims=True) / 15
    rounded = np.round((weight - low) / step) * step + low
    assert np.mean((expand(quantize(weight, 4)) - weight) ** 2) < 0.9 * np.mean((rounded - weight) ** 2)


@pytest.mark.parametrize("bits", [4, 8])
def test_constant_groups_survive_quantization(bits):
    weight = np.repeat(np.float32([[0], [3], [-0.5], [1e-12]]), 32, axis=1)
    np.testing.assert_allclose(expand(quantize(weight, bits)), weight, rtol=5e-3, atol=1e-9)


@pytest.mark.parametrize("width", [2, 15, 16, 50, 577])
def test_norms(backend, width):
    x, weight, bias = 3 * normal(9, width) + 1, normal(width), normal(width, seed=1)
    rms = apply(backend, x, lambda ops, x: ops.rms_norm(x, weight, 1e-5), width)
    np.testing.assert_allclose(rms, rms_norm(x, weight, 1e-5), atol=1e-5)
    layer = apply(backend, x, lambda ops, x: ops.layer_norm(x, weight, bias, 1e-5), width)
    np.testing.assert_allclose(layer, rms_norm(x - x.mean(1, keepdims=True), weight, 1e-5) + bias, atol=2e-5)


@pytest.mark.parametrize("width", [1, 21, 64])
def test_activations(backend, width):
    x = normal(6, 2 * width) * np.float32([[0], [0.01], [1], [5], [50], [500]])
    wide = x.astype(np.float64)
    gate, up = np.split(wide, 2, axis=1)
    silu = apply(backend, x, lambda ops, x: ops.activate(x, "silu", gated=True), width)
    np.testing.assert_allclose(silu, gate * (1 + np.tanh(gate / 2)) / 2 * up, rtol=1e-5, atol=1e-7)
    gelu = apply(backend, x, lambda ops, x: ops.activate(x, "gelu_tanh", gated=False), 2 * width)
    expected = wide * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3))) / 2
    np.testing.assert_allclose(gelu, expected, rtol=1e-5, atol=1e-7)


def rms_norm(x, weight, epsilon):
    return x / np.sqrt(np.mean(np.float64(x) ** 2, axis=-1, keepdims=True) + epsilon) * weight


def plain_attention(qkv, spec, kv_heads, size):
    count = len(qkv)
    q, k, v = np.split(qkv.reshape(count, -1, size).astype(np.float64), [spec.heads, spec.heads + kv_heads], axis=1)
    if spec.query_norm is not None:
        q, k = rms_norm(q, spec.query_norm, spec.norm_epsilon), rms_norm(k, spec.key_norm, spec.norm_epsilon)
    if spec.rope:
        turn = spec.rope.gain * np.exp(1j * np.arange(count)[:, None, None] * spec.rope.frequencies)
        turned = ((x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn for x in (q, k))
        q, k = (np.concatenate([x.real, x.imag], axis=-1) for x in turned)
    k, v = (np.repeat(x.astype(np.float16), spec.heads // kv_heads, axis=1).astype(np.float64) for x in (k, v))
    age = np.arange(count)[:, None] - np.arange(count)
    scores = np.einsum("qhd,khd->hqk", q, k) * spec.scale
    weights = np.where((age >= 0) & (age < (spec.window or count)), np.exp(scores), 0)
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(count, -1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "extras"),
    [
        (1, 1, 2, None, False),
        (9, 3, 64, None, True),
        (7, 1, 40, 37, True),
        (2, 2, 128, 130, False),
        (4, 2, 80, 1, True),
    ],
)
def test_attention_is_right_and_the_same_however_it_is_cut(backend, heads, kv_heads, size, window, extras):
    count, shape = 301, KVShape(2, kv_heads, size)
    qkv = normal(count, (heads + 2 * kv_heads) * size)
    rope = Rope(np.float32(1e4 ** -np.linspace(0, 1, size // 2)), gain=1.1)
    more = (rope, window, normal(size), normal(size, seed=1), 1e-6) if extras else (None, window)
    spec = Attention(1, heads, size**-0.5, *more)
    pages = np.random.default_rng(0).permutation(24).tolist()

    def run(cuts):
        cache = backend.kv_cache(shape, 24)
        slots = np.arange(24 * PAGE_TOKENS, dtype=np.int32)
        cache.write(slots, np.full((len(slots), shape.token_bytes // 2), np.nan, np.float16).view(np.uint16))
        executor = executor_for(backend, qkv, lambda ops, x: ops.attend(x, spec), heads * size, cache)
        return np.concatenate([executor.logits([span(*cut, pages)]) for cut in pairwise(cuts)])

    whole = run([0, count])
    np.testing.assert_allclose(whole, plain_attention(qkv, spec, kv_heads, size), atol=3e-3)
    np.testing.assert_array_equal(whole, run([0, 1, 17, 127, 129, 250, count]))
    np.testing.assert_array_equal(whole, run(range(count + 1)))


def test_kv_rows_come_back_as_written(backend):
    shape = KVShape(3, 2, 20)
    cache, rng = backend.kv_cache(shape, 5), np.random.default_rng(0)
    slots = rng.permutation(5 * PAGE_TOKENS).astype(np.int32)
    rows = rng.integers(0, 2**16, (len(slots), shape.token_bytes // 2), dtype=np.uint16)
    cache.write(slots, rows)
    np.testing.assert_array_equal(cache.read(slots[::-1].copy()), rows[::-1])
    with pytest.raises(ValueError, match="slot is outside"):
        cache.read(np.int32([5 * PAGE_TOKENS]))
    with pytest.raises(ValueError, match="rows must be"):
        cache.write(slots, rows[:, 1:])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Span([4], 0, [0], 1), "token id"),
        (Span([-1], 0, [0], 1), "token id"),
        (Span([0], 0, [64], 1), "page is outside"),
        (Span([0], 16, [0], 1), "too few pages"),
        (Span([0], -1, [0], 1), "position"),
        (Span([0], 2**31 - 1, [0], 1), "position"),
        (Span([0], 0, [0], 2), "outputs"),
    ],
)
def test_bad_spans_are_refused(backend, bad, message):
    with pytest.raises(ValueError, match=message):
        executor_for(backend, normal(4, 8), lambda ops, x: x, 8).logits([bad])


def test_mismatched_shapes_are_refused(backend):
    x, matrix = normal(4, 8), backend.matrix([normal(8, 9)])
    for layer, message in [
        (lambda ops, x: ops.linear(x, matrix), "as many columns"),
        (lambda ops, x: ops.rms_norm(x, normal(7), 0), "as wide"),
        (lambda ops, x: ops.attend(x, Attention(0, 5, 1.0)), "does not match"),
        (lambda ops, x: ops.attend(x, Attention(1, 2, 1.0)), "layer is outside"),
        (lambda ops, x: x + 5, "does not belong"),
    ]:
        with pytest.raises(ValueError, match=message):
            executor_for(backend, x, layer, 8)
    with pytest.raises(ValueError, match="one value a row"):
        backend.matrix([x], normal(5))
    weight = random_quantized(4, 8, 4, 4)
    weight.groups[3] = 2
    with pytest.raises(ValueError, match="group is out of range"):
        backend.matrix([weight])
