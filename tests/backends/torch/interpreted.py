"""The Triton kernels against the reference. test_triton.py runs this in its own process, interpreted or on a card."""

import numpy as np
import pytest
import torch

from baton.backends.ops import Attend, Operation, Rope
from baton.backends.step import Span
from baton.backends.torch import batch, reference, triton_kernels
from baton.backends.torch.batch import LANES, Layout
from baton.backends.torch.triton_kernels import attention, sampler
from baton.backends.torch.weights import Dense, upload_parts
from baton.checkpoints.weights import Quantized
from tests.backends.torch.device import DEVICE, torch_backend
from tests.backends.torch.draws import mixed_draws, sample_with
from tests.backends.torch.rows import rows_of
from tests.support.logits import baton_logits, divergence, random_tokens
from tests.support.models import write_tiny_llama


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield


@pytest.fixture(autouse=True)
def plain_dot(monkeypatch):
    """The interpreter's `tl.dot` is `np.matmul`. OpenBLAS on AVX2 rounds an output by its place in the tile."""

    def matmul(left, right, dtype=None):
        left, right = (np.ascontiguousarray(each, dtype) for each in (left, right))
        return (left[..., None] * right[..., None, :, :]).sum(axis=-2)

    monkeypatch.setattr(np, "matmul", matmul)


def assert_same_result(out, call, tolerance=1e-4):
    expected, actual = out.clone(), out.clone()
    call(reference, expected)
    call(triton_kernels, actual)
    assert not torch.equal(expected, out)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("centered", [False, True])
def test_norm(centered):
    x, weight, bias = torch.randn(3, 200) + 1, torch.randn(200), torch.randn(200) if centered else None
    assert_same_result(torch.zeros(3, 200), lambda kernels, out: kernels.norm(x, weight, bias, 0.1, out))


@pytest.mark.parametrize(
    ("function", "gated"), [("silu", True), ("gelu_tanh", False), ("gelu", True), ("sigmoid", False), ("tanh", False)]
)
def test_activate(function, gated):
    x = 3 * torch.randn(2, 1100 * (1 + gated))
    assert_same_result(torch.zeros(2, 1100), lambda kernels, out: kernels.activate(x, function, gated, out))


@pytest.mark.parametrize(
    ("tokens", "inputs", "dtype"), [(1, 128, torch.float16), (17, 72, torch.float32), (1160, 40, torch.float16)]
)
def test_dense_matmul_into_part_of_a_residual(tokens, inputs, dtype):
    x, block, bias = torch.randn(tokens, inputs).to(dtype), Dense(torch.randn(131, inputs).to(dtype)), torch.randn(131)
    assert_same_result(
        torch.randn(tokens, 140), lambda kernels, out: kernels.matmul(x, block, bias, out[:, 4:135], True)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("bits", "inputs", "group", "shuffled"),
    [(4, 96, 32, False), (4, 256, 128, True), (4, 80, 16, False), (8, 128, 128, False), (8, 100, 40, True)],
)
def test_quantized_matmul(bits, inputs, group, shuffled, dtype):
    random = np.random.default_rng(0)
    groups = (random.permutation(inputs) if shuffled else np.arange(inputs)).astype(np.int32) // group
    size = (70, groups.max() + 1)
    values = random.integers(2**bits, size=(70, inputs), dtype=np.uint8)
    scales, zeros = (random.uniform(-1, 1, size) / 2**bits).astype(np.float16), random.integers(2**bits, size=size)
    (block,) = upload_parts([Quantized(bits, values, scales, zeros.astype(np.float16), groups)], torch.device(DEVICE))
    x, out = torch.randn(5, inputs).to(dtype), torch.empty(5, 70)
    triton_kernels.matmul(x, block, None, out, accumulate=False)
    expected = x.double().cpu().numpy() @ (scales[:, groups] * (values - zeros[:, groups])).T
    np.testing.assert_allclose(out.cpu().numpy(), expected, atol=1e-2 if dtype == torch.float16 else 1e-4)


@pytest.mark.parametrize("tokens", [3, 70])
def test_a_gated_matmul_has_the_bits_of_its_two_steps(tokens):
    x, block, bias = torch.randn(tokens, 72).half(), Dense(torch.randn(2 * 75, 72).half()), torch.randn(2 * 75)
    both, expected, actual = torch.empty(tokens, 2 * 75), torch.empty(tokens, 75).half(), torch.empty(tokens, 75).half()
    triton_kernels.matmul(x, block, bias, both, accumulate=False)
    triton_kernels.activate(both, "silu", True, expected)
    triton_kernels.gated_matmul(x, block, bias, "silu", actual)
    assert torch.equal(actual, expected)


def attend(kernels, layer, qkv, spans, cache, padding=0):
    layout = Layout(len(qkv) + padding, LANES // (layer.heads // layer.kv_heads))
    rows = rows_of(spans, layout, qkv.device)
    arrays = vars(layer) | (vars(layer.rope) if layer.rope else {})
    vectors = {name: torch.tensor(each) for name, each in arrays.items() if isinstance(each, np.ndarray)}
    out = torch.zeros(layout.rows, layer.width)
    kernels.attend(torch.nn.functional.pad(qkv, (0, 0, 0, padding)), layer, vectors, rows, cache, out)
    return out[: len(qkv)]


@pytest.mark.parametrize(("heads", "kv_heads", "size", "window"), [(3, 1, 80, 20), (2, 2, 32, None)])
def test_attention(heads, kv_heads, size, window):
    """Unwritten slots hold NaN. The cache starts from the reference's keys, which spares the slow interpreter."""
    rope = Rope((100.0 ** -np.linspace(0, 1, size // 2)).astype(np.float32), gain=1.2)
    extras = (
        (rope, window, torch.randn(size).cpu().numpy(), torch.randn(size).cpu().numpy(), None, 0.1) if window else ()
    )
    layer = Attend(Operation(), heads, kv_heads, size, size**-0.5, *extras)
    qkv, pages = torch.randn(140, (heads + 2 * kv_heads) * size), [9, 2, 7, 1, 8, 3, 6, 4, 5]
    start = torch.full((2, 11 * 16, kv_heads, size), torch.nan, dtype=torch.float16)
    attend(reference, layer, qkv[:70], [Span([0] * 70, 0, pages, 0)], start)

    spans, rows = [Span([0] * 3, 0, [10], 0), Span([0] * 67, 70, pages, 0)], torch.cat((qkv[137:], qkv[70:137]))
    expected_cache, cache = start.clone(), start.clone()
    expected = attend(reference, layer, rows, spans, expected_cache, padding=2)
    actual = attend(triton_kernels, layer, rows, spans, cache, padding=2)
    torch.testing.assert_close(cache, expected_cache, equal_nan=True, atol=1e-3, rtol=2e-3)
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)


@pytest.fixture
def short_splits(monkeypatch):
    monkeypatch.setattr(batch, "SPLIT_TOKENS", 64)
    monkeypatch.setattr(attention, "SPLIT_TOKENS", 64)


@pytest.mark.parametrize(("size", "window"), [(16, None), (16, 70), (256, None)])
def test_attention_has_the_same_bits_however_it_is_cut_and_spread(short_splits, monkeypatch, size, window):
    layer, pages = Attend(Operation(), 2, 1, size, size**-0.5, window=window), list(range(13))[::-1]
    qkv, cache = torch.randn(200, 4 * size), torch.full((2, 13 * 16, 1, size), torch.nan, dtype=torch.float16)

    def rows(kernels, start, end, spare_parts):
        monkeypatch.setattr(batch, "SPARE_PARTS", spare_parts)
        return attend(kernels, layer, qkv[start:end], [Span([0] * (end - start), start, pages, 0)], cache)

    expected = rows(reference, 0, 200, 0)
    whole = rows(triton_kernels, 120, 200, 0)
    torch.testing.assert_close(whole, expected[120:], atol=1e-2, rtol=0)
    for start, end, spare_parts in [(199, 200, 0), (199, 200, 8), (125, 131, 64), (195, 197, 4), (128, 129, 8)]:
        assert torch.equal(rows(triton_kernels, start, end, spare_parts), whole[start - 120 : end - 120])


def test_a_nan_reaches_later_rows_only():
    layer, spans = Attend(Operation(), 1, 1, 16, 0.25), [Span([0] * 24, 0, [0, 1], 0)]
    qkv, cache = torch.randn(24, 48), torch.zeros((2, 32, 1, 16), dtype=torch.float16)
    clean = attend(triton_kernels, layer, qkv, spans, cache)
    for column in (20, 40):  # a key, and a value
        broken = qkv.clone()
        broken[20, column] = torch.nan
        out = attend(triton_kernels, layer, broken, spans, cache)
        assert torch.equal(out[:20], clean[:20]) and out[20:].isnan().all()


def test_the_sampler(monkeypatch):
    """Rounded logits have many ties, which a cut must break by id."""
    monkeypatch.setattr(sampler, "BLOCK", 512)
    logits, draws = (3 * torch.randn(40, 700)).round(), mixed_draws(40, 650)
    logits[7, 690], logits[8, 5], logits[9] = torch.nan, torch.inf, -logits[9].abs() - 1
    expected, actual = (sample_with(kernels, logits, draws, 650) for kernels in (reference, triton_kernels))
    assert [token for token, _ in actual] == [token for token, _ in expected]
    for (_, ours), (_, theirs) in zip(actual, expected, strict=True):
        assert ours == theirs or dict(ours.top) | {-1: ours.value} == pytest.approx(
            dict(theirs.top) | {-1: theirs.value}, abs=1e-4
        )


def test_whole_model(tmp_path):
    model, tokens = write_tiny_llama(tmp_path, num_hidden_layers=1, vocab_size=128), random_tokens(7, 128)
    backend = torch_backend()
    backend.kernels, backend.on_gpu = reference, False  # and so no graphs
    expected = baton_logits(model, tokens, backend)
    backend.kernels = triton_kernels
    assert 0 < divergence(expected, baton_logits(model, tokens, backend)) < (1e-5 if DEVICE == "cpu" else 1e-3)
