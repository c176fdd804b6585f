"""The delta rule and experts against plain numpy, on awkward sizes, on every instruction set and on PyTorch."""

import numpy as np
import pytest

from baton.backends import ops
from tests.backends.test_operations import apply, backend, normal, prepare, span  # noqa: F401


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def delta_rule(key_heads, key_size, heads, size, tokens):
    """An input, the layer, and what it should give. Gates run from closed to open, and decays from none to all."""
    keys = key_heads * key_size
    x, bias = normal(tokens, 2 * keys + heads * (size + 2)), normal(heads)
    x[:, -2 * heads :] *= 3 ** normal(tokens, 1)
    x[3, keys : 2 * keys] = 0
    rates, end = -np.float32(10.0 ** np.linspace(-3, 1, heads)), x.shape[1] - 2 * heads

    def layer(x):
        qkv, write, forget = ops.Slice(x, 0, end), ops.Slice(x, end, end + heads), ops.Slice(x, end + heads, x.width)
        return ops.DeltaRule(qkv, write, forget, bias, rates, key_heads, key_size, size)

    state, expected = np.zeros((heads, key_size, size)), []
    for row in np.float64(x):
        pair = row[: 2 * keys].reshape(2, key_heads, key_size).repeat(heads // key_heads, axis=1)
        query, key = pair / np.sqrt((pair**2).sum(-1, keepdims=True) + 1e-6)
        state *= np.exp(rates * np.logaddexp(0, row[-heads:] + bias))[:, None, None]
        error = row[2 * keys : end].reshape(heads, size) - np.einsum("hk,hkv->hv", key, state)
        state += np.einsum("hk,h,hv->hkv", key, sigmoid(row[end:-heads]), error)
        expected.append(np.einsum("hk,hkv->hv", query, state).ravel() / np.sqrt(key_size))
    return x, layer, np.array(expected)


@pytest.mark.parametrize("sizes", [(1, 128, 2, 128), (2, 6, 6, 21), (1, 256, 1, 80)])
def test_the_delta_rule(backend, sizes):  # noqa: F811
    x, layer, expected = delta_rule(*sizes, tokens=50)
    np.testing.assert_allclose(apply(backend, x, layer, [0, 15, 32, 33, 50]), expected, atol=3e-6)


def test_sequences_in_one_step_keep_their_own_states(backend):  # noqa: F811
    x, layer, _ = delta_rule(2, 6, 4, 40, tokens=40)
    alone, (executor, _) = apply(backend, x, layer), prepare(backend, x, layer)
    executor.logits([span(0, 7, state=0), span(0, 30, state=2)])
    together = executor.logits([span(30, 31, state=2), span(0, 20, state=1), span(7, 40, state=0)])
    assert np.array_equal(together, np.concatenate([alone[30:31], alone[:20], alone[7:]]))


ROUTES = {
    "softmax": {},
    "not normalized": {"normalized": False, "bias": normal(37)},
    "sigmoid": {"function": "sigmoid", "epsilon": 0.1, "choice_bias": normal(37) / 4, "scales": normal(37, seed=1)},
}


@pytest.mark.parametrize("options", ROUTES.values(), ids=ROUTES)
def test_routes(backend, options):  # noqa: F811
    x = np.round(2 * normal(9, 37))  # with ties
    logits = np.float64(x) + options.get("bias", 0)
    weights = sigmoid(logits) if "function" in options else np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    best = np.argsort(-(weights + options.get("choice_bias", 0)), kind="stable")[:, :5]
    chosen = np.take_along_axis(weights, best, 1)
    if options.get("normalized", True):
        chosen /= chosen.sum(1, keepdims=True) + options.get("epsilon", 0)
    found = apply(backend, x, lambda x: ops.Route(x, 5, **options))
    np.testing.assert_allclose(found, np.hstack([best, chosen * options.get("scales", np.ones(37))[best]]), rtol=1e-5)


def experts(backend, limit):  # noqa: F811
    """Rows are 50 wide, and their first 7 elements are also the router's logits."""
    gate_up, down, biases = normal(7, 42, 50) / 7, normal(7, 50, 21) / 5, normal(7, 92)
    first = [backend.matrix([each], bias[:42]) for each, bias in zip(gate_up, biases, strict=True)]
    second = [backend.matrix([each], bias[42:]) for each, bias in zip(down, biases, strict=True)]

    def layer(x):
        return ops.Experts(x, ops.Route(ops.Slice(x, 0, 7), 3), first, second, limit=limit, slope=1.7, residual=x)

    def expected(row):
        best, total = np.argsort(-row[:7])[:3], np.float64(row)
        for expert, weight in zip(best, np.exp(row[best]) / np.exp(row[best]).sum(), strict=True):
            gate, up = np.split(gate_up[expert] @ np.float64(row) + biases[expert, :42], 2)
            if limit:
                gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit) + 1
            hidden = gate * sigmoid(gate * (1.7 if limit else 1)) * up
            total += weight * (down[expert] @ hidden + biases[expert, 42:])
        return total

    return layer, expected


@pytest.mark.parametrize("limit", [None, 1.0])
def test_experts(backend, limit):  # noqa: F811
    x, (layer, expected) = normal(70, 50), experts(backend, limit)
    np.testing.assert_allclose(apply(backend, x, layer, [0, 3, 40, 70]), [expected(row) for row in x], atol=2e-5)


def test_a_row_that_is_not_finite_disturbs_no_other(backend):  # noqa: F811
    x, (layer, _) = normal(12, 50), experts(backend, None)
    clean = apply(backend, x, layer)
    x[2], x[5, 1] = np.nan, np.inf
    found = apply(backend, x, layer)
    assert np.array_equal(np.delete(found, [2, 5], 0), np.delete(clean, [2, 5], 0))
    assert np.isnan(found[2]).all()


def test_picks_and_scales_by_position(backend):  # noqa: F811
    x, factors = normal(9, 12), np.float32([1, 2, 3])
    picked = apply(backend, x, lambda x: ops.Pick(x, 3, np.float32([3, 0, 3])))
    assert np.array_equal(picked, np.hstack([x[:, 9:], x[:, :3], x[:, 9:]]))
    scaled = apply(backend, x, lambda x: ops.ScaleByPosition(x, factors, 2, 5))
    assert np.array_equal(scaled, np.hstack([x[:, :5] * factors[[0, 0, 1, 1, 2, 2, 2, 2, 2], None], x[:, 5:]]))
