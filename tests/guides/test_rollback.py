"""A matcher that went ahead and came back is the same as one that never left."""

import json
import random

import numpy as np
import pytest

from baton.request.generation import GuideSource
from tests.guides.support import allowed_ids, byte_level, engine_guides
from tests.guides.test_compiler import PERSON

TOKENIZER = byte_level(("<think>", "</think>"))
SOURCES = [
    GuideSource("json_schema", json.dumps(PERSON)),
    GuideSource("regex", "(a[bc]{1,2}d|b[bc]{1,2}e)+"),
    GuideSource("grammar", 'start: ("a" WORD "1" | "b" WORD "2")+\nWORD: /[xy]{1,3}/'),
    GuideSource("grammar", 'start: (<think> /[ab]*/ </think> | "a")+ "the end"'),
    GuideSource("grammar", 'start: (text "yes")+\ntext[lazy]: /[ab]*ab/'),
    GuideSource("grammar", 'start: (text "!")+\ntext[max_tokens=3]: /[ab]+/'),
]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("keep_masks", [True, False])
def test_rolling_back_gives_the_masks_of_stepping(source, keep_masks, monkeypatch):
    if not keep_masks:
        monkeypatch.setattr("baton.guides.matcher._KEPT_MASKS", 0)
    guides, chance = engine_guides(TOKENIZER), random.Random(0)
    matcher, token_ids = guides.matcher(source), []
    for _ in range(200):
        for _ in range(chance.randrange(5)):
            options = allowed_ids(matcher)
            token_ids.append(chance.choice(options[:6] if chance.random() < 0.7 else options))
            matcher.advance(token_ids[-1])
        if chance.random() < 0.5:
            matcher.mask()
        count = min(len(token_ids), chance.choice([0, 1, 1, 2, 3, 3, 30 * (chance.random() < 0.2)]))
        matcher.rollback(count)
        del token_ids[len(token_ids) - count :]
        stepped = guides.matcher(source, token_ids)
        assert np.array_equal(matcher.mask(), stepped.mask()), token_ids
        assert (matcher.position, matcher.is_complete, matcher.ended) == (
            len(token_ids),
            stepped.is_complete,
            stepped.ended,
        )


def test_a_matcher_cannot_go_back_before_its_start():
    with pytest.raises(ValueError, match="1 of 0"):
        engine_guides(TOKENIZER).matcher(SOURCES[0]).rollback(1)
