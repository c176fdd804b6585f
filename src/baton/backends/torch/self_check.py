"""Tries whether a row has the same bits alone, in batches of each tile size, and at the end of a prompt."""

import numpy as np

from baton.backends.base import Backend
from baton.backends.layer_cache import PAGE_TOKENS
from baton.backends.network import Network
from baton.backends.step import Draw, Span, StateCopy, Step
from baton.backends.torch.batch import SPLIT_TOKENS
from baton.backends.torch.graphs import can_record
from baton.request.generation import Sampling

_COMPANY = (0, 7, 40, 120)  # rows. Alone a second time too, since a kernel may also differ from run to run
_SHORT_TEXT = 24  # for networks that have slow, plain kernels
_SAMPLING = Sampling(top_k=50, top_p=0.9)


def differences(backend: Backend, network: Network) -> list[str]:
    """A draw stands for its row: its logprobs depend on the sum over all the logits."""
    longest = min(network.context, backend.step_tokens)
    length = min(SPLIT_TOKENS + _SHORT_TEXT if can_record(network) else _SHORT_TEXT, longest)
    text, other = np.random.default_rng(0).integers(network.vocab_size, size=(2, max(length, *_COMPANY))).tolist()
    count = len(text) // PAGE_TOKENS + 1
    pages, other_pages = list(range(count)), list(range(count, 2 * count))
    executor = backend.executor(network, backend.cache(network.cache_shape, 2 * count, 3), network.vocab_size)

    def span(tokens: list[int], start: int, table: list[int], outputs: int, state: int) -> Span:
        draws = [Draw(_SAMPLING, 0, 0, logprobs=5)] * outputs if network.head else []
        return Span(tokens, start, table, len(draws) or 1, draws, state)

    def last_row(start: int, company: int) -> object:
        spans = [span(other[:company], 0, other_pages, company, 2)] if company else []
        spans.append(span(text[start:length], start, pages, 1, 1))
        outcome = executor.run(Step(spans, [StateCopy(0, 1, start)] if start else []))[-1]
        return outcome.tobytes() if isinstance(outcome, np.ndarray) else outcome

    start = length - 1 if network.cache_shape.layers else 0  # an encoder's text cannot be cut
    if start:
        executor.run(Step([Span(text[:start], 0, pages, 0, state=0)]))
    alone = last_row(start, 0)
    cases = {f"beside {rows} rows" if rows else "between runs": (start, min(rows, longest)) for rows in _COMPANY}
    cases["at the end of a prompt"] = 0, 0
    return [name for name, case in cases.items() if last_row(*case) != alone]
