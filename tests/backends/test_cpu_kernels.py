"""Each kernel against plain numpy, on awkward sizes, for every instruction set that this processor runs."""

import ml_dtypes
import numpy as np
import pytest

from baton.backends.cpu import CpuBackend, _core
from baton.backends.network import Network
from baton.backends.ops import Embed, Linear
from baton.backends.quantize import quantize
from baton.backends.step import Span
from baton.checkpoints.gguf.blocks import to_floats
from baton.checkpoints.weights import NATIVE_TYPES, Quantized
from tests.support.blocks import random_blocks


@pytest.fixture(params=_core.instruction_sets())
def backend(request, monkeypatch):
    monkeypatch.setenv("BATON_ISA", request.param)
    return CpuBackend(threads=3)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def executor_for(backend, x, layer, width):
    """Token i is row i of `x`, and the logits are what `layer` makes of it."""
    table = backend.table(x, exact=True)
    head = backend.table(np.eye(width, dtype=np.float32), exact=True)
    network = Network(layer(Embed(table)), head, len(x))
    return backend.executor(network, backend.cache(network.cache_shape, 64), width)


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
    result = apply(backend, x, lambda x: Linear(x, matrix), rows)
    np.testing.assert_allclose(result, x @ weight.astype(np.float64).T + bias, atol=3e-4)


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 2e-4), (4, 2e-2)])
@pytest.mark.parametrize(("group", "shuffled"), [(32, False), (16, False), (48, True), (128, True), (1000, False)])
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(3, 5, 7), (29, 35, 290)])
def test_quantized_matmul_and_lookup(backend, bits, tolerance, group, shuffled, tokens, rows, columns):
    x, weight = normal(tokens, columns), random_quantized(rows, columns, bits, group, shuffled)
    matrix, expected = backend.matrix([weight]), x @ expand(weight).T
    result = apply(backend, x, lambda x: Linear(x, matrix), rows)
    np.testing.assert_allclose(result, expected, atol=tolerance * np.abs(expected).max())
    table = backend.table(weight)
    looked_up = apply(backend, x[: min(rows, tokens)], lambda _: Embed(table), columns)
    np.testing.assert_allclose(looked_up, expand(weight)[: len(looked_up)], rtol=1e-6)


@pytest.mark.parametrize("bits", [4, 8])
def test_integer_sums_do_not_overflow(backend, bits):
    ones = np.ones((16, 8), np.float16)
    weight = Quantized(
        bits, np.full((16, 256), 2**bits - 1, np.uint8), ones, 0 * ones, np.arange(256, dtype="i4") // 32
    )
    matrix, x = backend.matrix([weight]), np.repeat(np.float32([[1], [-1], [0]]), 256, axis=1)
    result = apply(backend, x, lambda x: Linear(x, matrix), 16)
    np.testing.assert_allclose(result, x @ expand(weight).T, rtol=1e-6)


def test_parts_of_different_formats_share_a_matrix_and_a_residual(backend):
    x, floats, symmetric = normal(7, 40), normal(9, 40), quantize(normal(20, 40), 8)
    zeroed = random_quantized(11, 40, 8, 8, shuffled=True)
    matrix = backend.matrix([floats, symmetric, zeroed], normal(40))
    expected = x @ np.concatenate([floats, expand(symmetric), expand(zeroed)]).T + normal(40) + x
    error = np.abs(apply(backend, x, lambda x: Linear(x, matrix, x), 40) - expected).max(0)
    assert np.all(error < np.repeat([1e-5, 0.15, 2e-3], [9, 20, 11]))  # activations of 32, 8 and 16 bits


def test_an_8_bit_table_meets_16_bit_activations(backend):
    x, blocks = normal(7, 64), random_blocks("Q8_0", 20, 64)
    symmetric = quantize(normal(20, 64), 8)
    for weight, floats in [(symmetric, expand(symmetric)), (blocks, to_floats(blocks))]:
        table, expected = backend.table(weight), x @ floats.T
        result = apply(backend, x, lambda x, table=table: Linear(x, table), 20)
        np.testing.assert_allclose(result, expected, atol=5e-5 * np.abs(expected).max())


@pytest.mark.parametrize("type", NATIVE_TYPES)
def test_block_formats_as_embeddings(backend, type):
    weight = random_blocks(type, 35, 512)
    table, expected = backend.table(weight), to_floats(weight)
    looked_up = apply(backend, expected, lambda _: Embed(table), 512)
    np.testing.assert_allclose(looked_up, expected, rtol=0, atol=2e-7 * np.abs(expected).max())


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


def test_mismatched_shapes_are_refused(backend):
    x, matrix = normal(4, 8), backend.matrix([normal(8, 9)])
    with pytest.raises(ValueError, match="as many columns"):
        executor_for(backend, x, lambda x: Linear(x, matrix), 8)
    with pytest.raises(ValueError, match="one value a row"):
        backend.matrix([x], normal(5))
    weight = random_quantized(4, 8, 4, 4)
    weight.groups[3] = 2
    with pytest.raises(ValueError, match="group is out of range"):
        backend.matrix([weight])
