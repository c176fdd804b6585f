import numpy as np
import pytest
import torch

from baton.backends.step import Draw, Span
from baton.backends.torch.draws import DrawTables
from baton.backends.torch.sampling import Sample
from baton.request.generation import Sampling
from tests.backends.torch.device import torch_backend
from tests.backends.torch.draws import mixed_draws, sample_with
from tests.support.logits import log_softmax

SHARES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
GREEDY = Sampling(temperature=0)


def served(logits, draws, tokens):
    backend = torch_backend()
    return sample_with(backend.kernels, logits.to(backend.device), draws, tokens)


def one(logits, draw, tokens=None):
    return served(torch.tensor([logits], dtype=torch.float32), [draw], tokens or len(logits))[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e300}, [1, 1, 1, 1, 1]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 10**12}, SHARES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0.0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_p": 0.3}, [0, 0.4, 0, 0.25, 0.2]),
        ({"min_p": 1.0}, [0, 1, 0, 0, 0]),
        ({"logit_bias": {0: np.log(4), 1: -100, 77: 5}}, [0.2, 0, 0.1, 0.25, 0.2]),
    ],
)
def test_distribution(settings, expected):
    draws = [Draw(Sampling(seed=3, **settings), 0, position) for position in range(2000)]
    logits = torch.tensor([*np.log(SHARES), 9.0], dtype=torch.float32).repeat(2000, 1)  # the last id is padding
    shares = np.bincount([token for token, _ in served(logits, draws, 5)], minlength=5) / 2000
    np.testing.assert_allclose(shares, np.divide(expected, np.sum(expected)), atol=0.035)
    assert np.array_equal(shares == 0, np.equal(expected, 0))


@pytest.mark.parametrize(
    ("logits", "settings", "expected"),
    [
        ([3, 2.5, 2, 1.8], {"repetition_penalty": 2.0}, 3),
        ([-1, -1.2, -1.4, -1.8], {"repetition_penalty": 2.0}, 3),
        ([1, 3, 2.9, 0], {"presence_penalty": 1.0}, 1),
        ([1, 3, 2.9, 0], {"frequency_penalty": 0.5}, 2),
        ([2, 3, 2.9, 0], {"presence_penalty": 2.0}, 0),
        ([-1, 2, 0, 0], {"repetition_penalty": 1e-300}, 1),
    ],
)
def test_penalties(logits, settings, expected):
    assert one(logits, Draw(Sampling(temperature=0, **settings), 0, 0, prompt=[0], output=[1, 2, 1]))[0] == expected


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(top_k=1), Sampling()])
def test_masks(sampling):
    logits = [0.0] * 64 + [50.0] * 6
    assert one(logits, Draw(sampling, 0, 0, mask=np.array([0, -(2**31)], np.int32)))[0] == 63
    assert one(logits, Draw(sampling, 0, 0, mask=np.zeros(9, np.int32), logprobs=1)) == (-1, None)


def test_logprobs_are_raw_and_equals_are_listed_by_id():
    logits = [-1.0, 2.0, -3.0, 2.0, 0.0, 9.0]
    expected = log_softmax(np.array(logits))
    token, logprob = one(logits, Draw(Sampling(temperature=0, logit_bias={2: 50}), 0, 0, logprobs=20), tokens=5)
    assert (token, logprob.value) == (2, pytest.approx(expected[2]))
    assert logprob.top == [(index, pytest.approx(expected[index])) for index in (1, 3, 4, 0, 2)]
    token, logprob = one(logits, Draw(GREEDY, 0, 0, given=4, logprobs=0), tokens=5)
    assert (token, logprob.value, logprob.top) == (4, pytest.approx(expected[4]), [])


def test_each_row_is_served_as_if_alone():
    random = np.random.default_rng(0)
    logits = torch.from_numpy(random.normal(0, 3, (60, 1001)).round(1).astype(np.float32))
    logits[7, 5], logits[8, 5] = torch.nan, torch.inf

    draws = mixed_draws(60, 1000)
    together = served(logits, draws, 1000)
    assert together == [served(logits[index : index + 1], [draws[index]], 1000)[0] for index in range(60)]
    assert [index for index, (token, _) in enumerate(together) if token < 0] == [7, 8]


def test_counts_kept_on_the_device_equal_fresh_ones(monkeypatch):
    """Sequences come, go and sit out, and their drafts are wrong. The table is cut between a draft's rows."""
    monkeypatch.setattr("baton.backends.torch.draws._SEATS_AT_ONCE", 2)
    random, backend = np.random.default_rng(0), torch_backend()
    tables, outputs = DrawTables(20, backend.device), [[] for _ in range(50)]
    settings = [
        Sampling(
            seed=n, frequency_penalty=n % 3, repetition_penalty=1 + n % 2, logit_bias={n % 20: 2.0} if n % 5 else {}
        )
        for n in range(50)
    ]
    for step in range(12):
        spans = []
        for n in random.choice(50, 40 if step == 6 else 9, replace=False).tolist():
            draft = random.integers(20, size=random.integers(3)).tolist()
            texts = [outputs[n] + draft[:ahead] for ahead in range(len(draft) + 1)]
            draws = [Draw(settings[n], 0, len(text), [n % 7], text, logprobs=20, processed=True) for text in texts]
            spans.append(Span([], 0, [], len(draws), draws, sequence=n))
            outputs[n] += random.integers(20, size=2).tolist()
        draws = [draw for span in spans for draw in span.draws]
        logits = torch.from_numpy(random.normal(size=(len(draws), 20)).astype(np.float32)).to(backend.device)
        table, drawn = tables.table(spans, draws), []
        for at in range(0, len(draws), 4):
            drawn += Sample(backend.kernels, logits[at : at + 4], draws[at : at + 4], table.rows(at, at + 4)).read()
        assert drawn == served(logits, draws, 20)
    assert len(table.counts) <= 41  # seats were used again
