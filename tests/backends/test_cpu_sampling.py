"""The sampler against distributions worked out in numpy."""

import numpy as np
import pytest

from baton.backends.cpu import CpuBackend
from baton.backends.network import Network
from baton.backends.ops import Embed
from baton.backends.step import Draw, Span, Step
from baton.request.generation import Sampling

LOGITS = 2 * np.random.default_rng(3).standard_normal(75).astype(np.float32)
GREEDY = Sampling(temperature=0)


def serve(draws, logits=LOGITS, tokens=None):
    backend = CpuBackend(threads=2)
    table, head = backend.table(np.ones((1, 1), np.float32)), backend.table(np.float32(logits)[:, None])
    network = Network(Embed(table), head, 1)
    executor = backend.executor(network, backend.cache(network.cache_shape, 1), tokens or len(logits))
    return [drawn for (drawn,) in executor.run(Step([Span([0], 0, [0], 1, [draw]) for draw in draws]))]


def pick(sampling, logits=LOGITS, **fields):
    return serve([Draw(sampling, 0, 0, **fields)], logits)[0][0]


def expected_shares(sampling):
    order = np.argsort(-LOGITS)[: sampling.top_k or None]
    weights = np.exp((np.float64(LOGITS[order]) - LOGITS.max()) / sampling.temperature)
    kept = (np.cumsum(weights) - weights < sampling.top_p * weights.sum()) & (weights >= sampling.min_p)
    shares = np.zeros(len(LOGITS))
    shares[order[kept]] = weights[kept] / weights[kept].sum()
    return shares


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.5}, {"top_k": 5}, {"top_k": 10**12}, {"top_p": 0.8}, {"min_p": 0.1, "temperature": 2},
     {"top_k": 20, "top_p": 0.9, "temperature": 3}],
)  # fmt: skip
def test_tokens_follow_the_distribution(settings):
    sampling, count = Sampling(seed=5, **settings), 20000
    tokens = [token for token, _ in serve([Draw(sampling, 0, position) for position in range(count)])]
    seen, expected = np.bincount(tokens, minlength=len(LOGITS)), expected_shares(sampling) * count
    assert not seen[expected == 0].any()
    assert np.all(np.abs(seen - expected) <= 5 * np.sqrt(expected) + 2)


def test_the_random_number_depends_on_seed_choice_and_position_alone():
    flat = np.zeros(50000)
    keys = [(1, 0, 0), (2, 0, 0), (1, 1, 0), (1, 0, 1), (0, 1, 0), (2**63 - 1, 0, 0)]
    draws = [Draw(Sampling(seed=seed), choice, position) for seed, choice, position in keys]
    together = serve(draws, flat)
    assert len(set(together)) == len(keys)
    assert together == [serve([draw], flat)[0] for draw in draws]


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"temperature": 1e-40}, {"temperature": 1e-5}, {"top_p": 1e-9}, {"top_p": 0.0}, {"top_k": 1},
     {"min_p": 1.0}, {"temperature": 1e300, "top_k": 1}],
)  # fmt: skip
def test_extreme_settings_are_greedy(settings):
    assert {pick(Sampling(seed=seed, **settings)) for seed in range(20)} == {LOGITS.argmax()}


def test_penalties_and_bias():
    def greedy(logits, prompt=(), output=(), **settings):
        return pick(Sampling(temperature=0, **settings), logits, prompt=prompt, output=output)

    assert greedy([3, 2], output=[0, 0], frequency_penalty=0.6) == 1
    assert greedy([3, 2], output=[0, 0], presence_penalty=0.6) == 0
    assert greedy([3, 2], prompt=[0], presence_penalty=2) == 0
    assert greedy([3, 2], prompt=[0], repetition_penalty=1.6) == 1
    assert greedy([3, 2], prompt=[0, 0], output=[0], repetition_penalty=1.4) == 0
    assert greedy([-2, -3], output=[0], repetition_penalty=1.6) == 1
    assert greedy([3, 2], output=[1], repetition_penalty=1e-300) == 1
    assert greedy([3, 2], logit_bias={1: 1.5}) == 1
    assert greedy([2, 2]) == 0


def test_masks_and_padding_forbid_tokens():
    mask = np.int32([1 << 3, -(2**31)])
    draws = [Draw(Sampling(temperature=100, logit_bias={70: 100}), 0, position, mask=mask) for position in range(99)]
    assert {token for token, _ in serve(draws)} == {3, 63}
    assert pick(GREEDY, mask=np.int32([0, 0, 0])) == -1
    ((token, logprob),) = serve([Draw(GREEDY, 0, 0, logprobs=5)], [1, 2, 50], tokens=2)
    assert (token, [entry[0] for entry in logprob.top]) == (1, [1, 0])


def test_logprobs_are_raw():
    raw = LOGITS - np.log(np.exp(np.float64(LOGITS)).sum())
    steered = Sampling(temperature=0.1, logit_bias={7: 100})
    for token, logprob in serve([Draw(steered, 0, 0, logprobs=20), Draw(GREEDY, 0, 0, given=7, logprobs=20)]):
        assert (token, logprob.value) == (7, pytest.approx(raw[7], abs=1e-5))
        assert logprob.top == [(id, pytest.approx(raw[id], abs=1e-5)) for id in np.argsort(-raw)[:20]]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_logits_give_no_token(bad):
    assert pick(GREEDY, [1, bad, 2]) == -1


def test_ids_outside_the_vocabulary_are_refused():
    for draw in (Draw(GREEDY, 0, 0, given=75), Draw(Sampling(logit_bias={-1: 1.0}), 0, 0),
                 Draw(Sampling(presence_penalty=1), 0, 0, output=[-1])):  # fmt: skip
        with pytest.raises(ValueError, match=r"vocabulary|logit_bias"):
            serve([draw])
