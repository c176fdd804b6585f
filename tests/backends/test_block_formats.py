"""GGUF's block formats on the CPU, against the gguf library's own decoding."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from baton.backends.cpu import _core
from baton.backends.cpu.packing import pack
from baton.backends.quantize import plain, quantize
from baton.checkpoints.gguf.blocks import blocks_of, mxfp4_blocks, to_floats, widened_types
from baton.checkpoints.weights import NATIVE_TYPES
from baton.request.errors import SetupError
from tests.support.blocks import random_blocks

MACHINES = {name: _core.Machine(name, 2) for name in _core.instruction_sets()}
BEST = next(iter(MACHINES.values()))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def multiply(machine, parts, x, bits=None, table=False):
    matrix = _core.Matrix(pack(machine, parts, bits, table), None)
    out = np.empty((len(x), sum(part.shape[0] for part in parts)), np.float32)
    matrix.multiply(machine, x, out)
    return out


def rounded(x, columns=32):
    """As the kernels round activations: to 8 bits, with a scale for so many columns."""
    groups = x.reshape(len(x), -1, columns)
    top = np.abs(groups).max(-1, keepdims=True)
    return (np.rint(groups * (np.float32(127) / top)) * (top.astype(np.float64) / 127)).reshape(x.shape)


def columns_for(type):
    return 768 if gguf.GGML_QUANT_SIZES[Type[type]][0] == 256 else 352  # the last slab is short where it may be


@pytest.mark.parametrize(("type", "table"), [*((type, False) for type in NATIVE_TYPES), ("Q6_K", True)])
def test_products_are_right_and_have_one_set_of_bits(type, table):
    weight = random_blocks(type, 53, columns_for(type))
    x = normal(103, weight.columns)
    whole = multiply(BEST, [weight], x, table=table)
    expected = rounded(x, 256 if type.endswith("_K") and not table else 32) @ to_floats(weight).astype(np.float64).T
    np.testing.assert_allclose(whole, expected, atol=2e-6 * np.abs(expected).max())
    for machine in MACHINES.values():
        for tokens in (*range(1, 19), 33, len(x)):
            np.testing.assert_array_equal(multiply(machine, [weight], x[-tokens:], table=table), whole[-tokens:])


@pytest.mark.parametrize("type", NATIVE_TYPES)
@pytest.mark.parametrize("byte", [0x00, 0x77, 0x7F, 0x80, 0xFF])
def test_the_largest_integer_sums_do_not_overflow(type, byte):
    weight = random_blocks(type, 16, 256, byte)
    x = np.repeat(np.float32([[1], [-1]] * 8), 256, axis=1)
    expected, size = x @ to_floats(weight).astype(np.float64).T, np.abs(to_floats(weight)).sum(1).max()
    for machine in MACHINES.values():
        for tokens in (2, 8, 16):
            np.testing.assert_allclose(multiply(machine, [weight], x[:tokens]), expected[:tokens], atol=1e-5 * size)


@pytest.mark.parametrize("type", NATIVE_TYPES)
def test_weights_take_their_size_in_the_file(type):
    weight = random_blocks(type, 32, columns_for(type))
    assert 1 <= _core.Matrix(pack(BEST, [weight], None), None).bytes / weight.read().nbytes < 1.02


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_token_alone(value):
    x = normal(7, 256)
    x[3, 70] = value
    for machine in MACHINES.values():
        for type in NATIVE_TYPES:
            finite = np.isfinite(multiply(machine, [random_blocks(type, 20, 256)], x))
            assert not finite[3].any()
            assert np.delete(finite, 3, axis=0).all()


def test_any_mix_of_types_shares_a_matrix():
    parts = [random_blocks(type, 5 + 3 * index, 512) for index, type in enumerate((*NATIVE_TYPES, "Q4_1", "Q3_K"))]
    parts += [parts[-1][::2], normal(9, 512), quantize(normal(3, 512), 4)]
    x = normal(9, 512)
    apart = np.concatenate([multiply(BEST, [part], x) for part in parts], axis=1)
    np.testing.assert_array_equal(multiply(BEST, parts, x), apart)


@pytest.mark.parametrize("type", ["Q4_1", "Q2_K", "IQ3_S"])
def test_rarer_types_are_widened(type):
    weight, x = random_blocks(type, 20, 256), normal(3, 256)
    expected = x @ to_floats(weight).T
    np.testing.assert_allclose(multiply(BEST, [weight], x), expected, atol=0.02 * np.abs(expected).max())
    assert widened_types([Type[type], Type.Q4_K, Type.F16, Type[type]]) == [type]


@pytest.mark.parametrize("type", [*NATIVE_TYPES, "Q3_K"])
def test_other_backends_get_plain_integers(type):
    weight = random_blocks(type, 7, 256)
    wide, floats = plain(weight, None), to_floats(weight)
    got = wide.scales[:, wide.groups].astype(np.float32) * (wide.values - wide.zeros[:, wide.groups].astype(np.float32))
    np.testing.assert_allclose(got, floats, atol=0 if type in ("Q4_0", "Q8_0") else np.abs(floats).max() / 200)


def test_rows_are_chosen_without_being_read():
    weight = random_blocks("Q4_K", 12, 256)
    unreadable = type(weight)(weight.type, weight.columns, weight.rows, None)
    order = np.array([3, 0, 5])
    assert unreadable[2:10][order].shape == (3, 256)
    np.testing.assert_array_equal(to_floats(weight[2:10][order]), to_floats(weight)[2:10][order])


def test_mxfp4_from_safetensors():
    rng = np.random.default_rng(0)
    values, scales = rng.integers(0, 256, (2, 5, 3, 16), np.uint8), rng.integers(120, 130, (2, 5, 3), np.uint8)
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nibbles = np.stack([values & 15, values >> 4], axis=-1).reshape(2, 5, 3, 32)
    expected = np.concatenate([levels, -levels])[nibbles] * 2.0 ** (scales[..., None] - 127.0)
    np.testing.assert_array_equal(to_floats(mxfp4_blocks(values, scales)[5:]), expected[1].reshape(5, 96))
    with pytest.raises(SetupError, match="do not match"):
        mxfp4_blocks(values, scales[:1])


def test_bad_blocks_are_refused():
    with pytest.raises(SetupError, match="not whole blocks of 256"):
        blocks_of("w", Type.Q4_K, np.zeros((2, 100), np.uint8))
    with pytest.raises(SetupError, match="unsupported quantization Q8_K"):
        blocks_of("w", Type.Q8_K, np.zeros((2, 292), np.uint8))
    with pytest.raises(ValueError, match="wrong number of bytes"):
        _core.pack_blocks(BEST, _core.Format.Q6_K, np.zeros((2, 144), np.uint8), 256, False)
    with pytest.raises(ValueError, match="whole number of blocks"):
        _core.pack_blocks(BEST, _core.Format.Q4_K, np.zeros((2, 18), np.uint8), 32, False)


def test_bits_are_equal_at_any_thread_count():
    parts = [random_blocks("Q4_K", 1000, 512), random_blocks("Q6_K", 200, 512), normal(100, 512)]
    for x in (normal(1, 512), normal(120, 512)):
        alone, *shared = (multiply(_core.Machine(next(iter(MACHINES)), n), parts, x, 8) for n in (1, 2, 7, 32))
        for result in shared:
            np.testing.assert_array_equal(result, alone)


@pytest.mark.parametrize("rows", [4096, 6144, 28672])  # Llama 3 8B: attention's output and down; QKV; gate and up
def test_one_token_of_an_8b_model_has_four_tasks_for_each_of_32_threads(rows):
    assert _core.Matrix(pack(BEST, [random_blocks("Q4_K", rows, 256)], None), None).tasks(1) >= 4 * 32
