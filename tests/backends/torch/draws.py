"""Draws with every setting, and the sampler by itself."""

import numpy as np

from baton.backends.step import Draw, Span
from baton.backends.torch.draws import DrawTables
from baton.backends.torch.sampling import Sample
from baton.request.generation import Sampling


def sample_with(kernels, logits, draws, tokens):
    table = DrawTables(tokens, logits.device).table([Span([], 0, [], len(draws), draws)], draws)
    return Sample(kernels, logits, draws, table).read()


def mixed_draws(count, tokens, seed=0):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    def draw(index):
        sampling = Sampling(
            seed=index,
            temperature=pick(0, 0.7, 1.5),
            top_k=pick(0, 9),
            top_p=pick(1.0, 0.8),
            min_p=pick(0.0, 0.1),
            repetition_penalty=pick(1.0, 1.3),
            presence_penalty=pick(0.0, 0.5),
            frequency_penalty=pick(0.0, -0.75),
            logit_bias=pick({}, {tokens - 1: 8.0}),
        )
        mask = pick(None, random.integers(-(2**31), 2**31, tokens // 32 + 1).astype(np.int32))
        prompt, output = random.integers(tokens, size=(2, tokens // 2)).tolist()
        given, logprobs = pick(None, None, None, 11), pick(None, 0, 3, 20)
        return Draw(sampling, index % 3, index, prompt, output, mask, given, logprobs, pick(False, True))

    return [draw(index) for index in range(count)]
