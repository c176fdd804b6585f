"""The Triton kernels against the reference. test_triton.py runs this in a process with Triton's interpreter on."""

import numpy as np
import pytest
import torch

from baton.backends.ops import Attend, Operation, Rope
from baton.backends.step import Span
from baton.backends.torch import reference, triton_kernels
from baton.backends.torch.batch import Layout
from baton.backends.torch.weights import Dense, upload_parts
from baton.checkpoints.weights import Quantized
from tests.support.logits import backend_on_cpu, baton_logits, divergence, random_tokens
from tests.support.models import write_tiny_llama


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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


@pytest.mark.parametrize(("function", "gated"), [("silu", True), ("gelu_tanh", False), ("gelu_tanh", True)])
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
    (block,) = upload_parts([Quantized(bits, values, scales, zeros.astype(np.float16), groups)], torch.device("cpu"))
    x, out = torch.randn(5, inputs).to(dtype), torch.empty(5, 70)
    triton_kernels.matmul(x, block, None, out, accumulate=False)
    expected = x.double().numpy() @ (scales[:, groups] * (values - zeros[:, groups])).T
    np.testing.assert_allclose(out.numpy(), expected, atol=1e-2 if dtype == torch.float16 else 1e-4)


def attend(kernels, attention, qkv, spans, cache, padding=0):
    fitting = Layout.fitting(spans)
    layout = Layout(fitting.rows + padding, fitting.tiles + padding)
    batch = layout.view(torch.from_numpy(layout.pack(spans)))
    arrays = vars(attention) | (vars(attention.rope) if attention.rope else {})
    vectors = {name: torch.from_numpy(each) for name, each in arrays.items() if isinstance(each, np.ndarray)}
    out = torch.zeros(layout.rows, attention.heads * cache.shape[-1])
    kernels.attend(torch.nn.functional.pad(qkv, (0, 0, 0, padding)), attention, vectors, batch, cache, out)
    return out[: fitting.rows]


@pytest.mark.parametrize(("heads", "kv_heads", "size", "window"), [(3, 1, 80, 20), (2, 2, 32, None)])
def test_attention(heads, kv_heads, size, window):
    """Unwritten slots hold NaN. The cache starts from the reference's keys, which spares the slow interpreter."""
    rope = Rope((100.0 ** -np.linspace(0, 1, size // 2)).astype(np.float32), gain=1.2)
    extras = (rope, window, torch.randn(size).numpy(), torch.randn(size).numpy(), None, 0.1) if window else ()
    attention = Attend(Operation(), heads, kv_heads, size, size**-0.5, *extras)
    qkv, pages = torch.randn(140, (heads + 2 * kv_heads) * size), [9, 2, 7, 1, 8, 3, 6, 4, 5]
    start = torch.full((2, 11 * 16, kv_heads, size), torch.nan, dtype=torch.float16)
    attend(reference, attention, qkv[:70], [Span([0] * 70, 0, pages, 0)], start)

    spans, rows = [Span([0] * 3, 0, [10], 0), Span([0] * 67, 70, pages, 0)], torch.cat((qkv[137:], qkv[70:137]))
    expected_cache, cache = start.clone(), start.clone()
    expected = attend(reference, attention, rows, spans, expected_cache, padding=2)
    actual = attend(triton_kernels, attention, rows, spans, cache, padding=2)
    torch.testing.assert_close(cache, expected_cache, equal_nan=True, atol=1e-3, rtol=2e-3)
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)


def test_whole_model(tmp_path):
    model, tokens = write_tiny_llama(tmp_path, num_hidden_layers=1, vocab_size=128), random_tokens(7, 128)
    backend = backend_on_cpu("torch")
    expected = baton_logits(model, tokens, backend)
    backend.kernels = triton_kernels
    assert 0 < divergence(expected, baton_logits(model, tokens, backend)) < 1e-5
