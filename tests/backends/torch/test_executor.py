"""The torch backend. On the CPU device, that is everything but the Triton kernels and CUDA's own calls."""

import numpy as np
import pytest

from baton.backends import create_backend
from baton.backends.step import UNREAD, Draw, PageCopy, Span, Step
from baton.backends.torch import executor as executing
from baton.backends.torch import graphs
from baton.checkpoints import open_checkpoint
from baton.models import load_network
from baton.request.errors import SetupError
from baton.request.generation import Sampling
from tests.backends.torch.device import torch_backend
from tests.models.invented import write_invented
from tests.models.tiny import servable
from tests.support.logits import baton_logits, divergence, executor_for, random_tokens
from tests.support.models import tiny_llama

TOKENS = random_tokens(90)
PAGES = [3, 9, 1, 7, 5, 8]


def fresh(quantize="none"):
    return executor_for(tiny_llama(), torch_backend(quantize))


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


def test_recorded_steps_equal_direct_ones(monkeypatch):
    """The recorder keeps the pass and its buffers, as a CUDA graph does, and counts the replays."""
    monkeypatch.setattr(graphs, "SIZES", (1, 4, 8, 32))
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
    for length in (25, 40):  # a reply, a draft and a prompt
        spans = [Span([7], 18, [0, 1], 1), Span([1, 2, 3], 17, [2, 3], 3), Span(TOKENS[:length], 0, [20, 21, 22], 1)]
        assert np.array_equal(recorded.logits(spans), direct.logits(spans))
    assert replays == [8, 8, 4, 1, 32]


@pytest.mark.parametrize(
    ("family", "recorded"),
    [("granite", True), ("ministral3", True), ("qwen3_moe", False), ("lfm2", False), ("gemma3", True)],
)
def test_no_graph_is_recorded_of_experts_or_recurrent_layers(tmp_path, family, recorded):
    network = load_network(open_checkpoint(str(write_invented(tmp_path, servable(family)))), torch_backend())
    assert graphs.can_record(network) == recorded


def test_recorded_steps_find_each_sequences_ring(tmp_path):
    model = write_invented(tmp_path, servable("gemma3") | {"num_hidden_layers": 2, "sliding_window_pattern": 2})
    direct, recorded = (executor_for(model, torch_backend()) for _ in range(2))
    recorded.prepare(lambda run: run)
    for start, end in [(0, 13), (13, 27), (27, 28)]:  # the window is 24
        spans = [Span(TOKENS[start + n : end + n], start, [n, 2 + n], 1, state=1 - n) for n in range(2)]
        assert np.array_equal(recorded.logits(spans), direct.logits(spans))


def test_a_sequences_pages_may_change_between_its_steps():
    executor, pages = fresh(), [0, 1]
    executor.logits([Span(TOKENS[:16], 0, [5], 0), Span(TOKENS[40:56], 0, [0], 0)])
    span = Span([3], 16, pages, 1, sequence=7)
    before, pages[0] = executor.logits([span]), 5
    assert np.array_equal(executor.logits([span]), fresh().logits([Span([*TOKENS[:16], 3], 0, [0, 1], 1)]))
    assert not np.array_equal(executor.logits([span]), before)


@pytest.mark.parametrize("recorded", [False, True])
def test_unread_tokens_come_from_the_last_steps_draws(monkeypatch, recorded):
    monkeypatch.setattr(executing, "_LOGIT_ROWS", 2)
    monkeypatch.setattr(graphs, "SIZES", (16,))
    executor, draws = fresh(), [Draw(Sampling(seed=4), 0, position) for position in range(4)]
    if recorded:
        executor.prepare(lambda run: run)
    forbidden = Draw(Sampling(), 0, 0, mask=np.zeros(1, np.int32))
    wants = [draws[:2], [], draws[2:3], [forbidden], draws[3:]]
    first = executor.launch(Step([Span(TOKENS[n : n + 3], 0, [n], len(w), w, sequence=n) for n, w in enumerate(wants)]))
    first.serve()
    executor.run(Step(before=[PageCopy(0, 9)]))

    def second(tokens):
        spans = [Span([tokens[n]], 3, [n], 1, sequence=n) for n in (4, 3, 0, 2)]
        return executor.logits([Span(TOKENS[:2], 3, [1], 1, sequence=1), *spans])

    ahead, (outcomes, seconds) = second([UNREAD] * 5), first.wait()
    assert (outcomes[3], seconds > 0) == ([(-1, None)], True)
    assert np.array_equal(ahead, second([max(each[-1][0], 0) if each else 0 for each in outcomes]))
    with pytest.raises(ValueError, match="drew none"):
        second([UNREAD] * 5)


def test_kv_moves_between_caches():
    backend = torch_backend()
    network = load_network(open_checkpoint(tiny_llama()), backend)
    source, target = (backend.cache(network.cache_shape, 4) for _ in range(2))
    expected = backend.executor(network, source, 500).logits([Span(TOKENS[:21], 0, [0, 1], 1)])
    rows = source.read([0, 1], 0, 20)
    assert rows.nbytes == 20 * network.cache_shape.token_bytes
    target.write([2, 3], 0, rows)
    assert np.array_equal(backend.executor(network, target, 500).logits([Span(TOKENS[20:21], 20, [2, 3], 1)]), expected)
    with pytest.raises(ValueError, match="outside"):
        target.read([4], 0, 1)


def test_draws_follow_their_rows_across_chunks_of_logits(monkeypatch):
    monkeypatch.setattr(executing, "_LOGIT_ROWS", 64)
    executor, span = fresh(), Span(TOKENS, 0, PAGES, 80)
    draws = [Draw(Sampling(temperature=0), 0, position) for position in range(80)]
    (results,) = executor.run(Step([Span(TOKENS, 0, PAGES, 80, draws)]))
    assert [token for token, _ in results] == executor.logits([span]).argmax(axis=1).tolist()


@pytest.mark.parametrize(("quantize", "limit"), [("int8", 2e-3), ("int4", 0.2)])
def test_quantized_weights_stay_close(quantize, limit):
    stored, quantized = (baton_logits(tiny_llama(), TOKENS, torch_backend(each)) for each in ("none", quantize))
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
