"""The engine's side: forced tokens, resuming, the cache and the limits."""

import json
import subprocess
import sys
import threading

import numpy as np
import pytest

from baton.guides import GuideCompiler, Matcher
from baton.guides.cache import CACHED_GUIDES, GuideCache
from baton.guides.vocabulary import Vocabulary
from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource
from tests.guides.support import allowed_ids, byte_level, engine_guides, sentencepiece, text_of, wander

PERSON = {
    "type": "object",
    "properties": {"the weather in Paris": {"enum": ["the same", "the sky", "🦩 鱻"]}, "note": {"type": "string"}},
    "required": ["the weather in Paris", "note"],
    "additionalProperties": False,
}
YES = GuideSource("regex", "yes")


@pytest.fixture
def compiler(request):
    compiler = GuideCompiler(byte_level().files, byte_level().eos_ids, max_seconds=getattr(request, "param", 60))
    yield compiler
    compiler.close()


def compiled(compiler: GuideCompiler, source: GuideSource, output=()) -> Matcher:
    return compiler.start(source, output).future.result(timeout=120)


@pytest.mark.parametrize("family", [byte_level, sentencepiece])
@pytest.mark.parametrize("seed", range(5))
def test_resuming_at_any_token_gives_the_masks_of_stepping(family, seed):
    guides, source = engine_guides(family()), GuideSource("json_schema", json.dumps(PERSON))
    token_ids = wander(guides.matcher(source), family(), seed)
    stepped, forced = guides.matcher(source), 0
    for position, token_id in enumerate(token_ids):
        assert np.array_equal(guides.matcher(source, token_ids[:position]).mask(), stepped.mask())
        assert stepped.forced() == (token_id if len(allowed_ids(stepped)) == 1 else None)
        forced += stepped.forced() is not None
        stepped.advance(token_id)
    assert forced >= 4 and guides.matcher(source, token_ids).ended


@pytest.mark.parametrize("family", [byte_level, sentencepiece])
@pytest.mark.parametrize("text", ["hello a <|im_end|> </s> 🦩 e\u0301 ▁ \n", " Once upon a time 你好" * 40])
def test_a_constant_is_forced_to_its_exact_bytes(family, text):
    matcher, token_ids = engine_guides(family()).matcher(GuideSource("choice", json.dumps([text]))), []
    while not matcher.ended:
        token_ids.append(matcher.forced())
        matcher.advance(token_ids[-1])
    assert text_of(family(), token_ids) == text and family().special_ids.isdisjoint(token_ids[:-1])


def test_forced_text_has_the_tokenizers_own_spelling():
    text = "Once upon a time there was a little model that counted. " * 5
    matcher = engine_guides(byte_level()).matcher(GuideSource("choice", json.dumps([text])))
    assert wander(matcher, byte_level(), seed=0)[:-1] == byte_level().encode(text)


def test_an_added_token_that_is_an_html_tag_is_text():
    tokenizer = byte_level(("<b>", "<think>"))
    matcher = engine_guides(tokenizer).matcher(GuideSource("regex", ".*"))
    assert [matcher.allows(tokenizer.added_tokens[name]) for name in ("<b>", "<think>")] == [True, False]


def test_every_eos_id_may_end_a_match():
    matcher = GuideCache(Vocabulary.of(byte_level(), [0, 2], True)).matcher(YES, byte_level().encode("yes"))
    assert allowed_ids(matcher) == [0, 2] and matcher.forced() is None


def test_output_that_does_not_follow_the_guide_is_refused(compiler):
    for output in (byte_level().encode("no"), [511], [2], [2, *byte_level().encode("yes")]):
        with pytest.raises(InvalidRequest, match="guide"):
            compiled(compiler, YES, output)


def test_the_cache_keeps_the_most_recently_used():
    cache = GuideCache(engine_guides(byte_level()).vocabulary)
    sources = [GuideSource("regex", str(number)) for number in range(CACHED_GUIDES + 1)]
    for source in sources:
        cache.matcher(source)
        cache.matcher(sources[0], byte_level().encode("0"))
    assert cache.cached(sources[1]) is None and not cache.cached(sources[0]).is_complete


def test_the_loop_is_woken_when_a_guide_is_ready():
    woken = threading.Event()
    compiler = GuideCompiler(byte_level().files, byte_level().eos_ids, woken.set)
    pending = compiler.start(YES)
    assert woken.wait(120) and pending.poll() is not None
    compiler.close()


@pytest.mark.parametrize("compiler", [0.25], indirect=True)
def test_a_slow_guide_is_refused_and_holds_up_no_cached_one(compiler):
    compiled(compiler, YES)
    patterns = {f"^a{number}$": {} for number in range(20_000)}  # each pair is checked for overlap
    slow = GuideSource("json_schema", json.dumps({"patternProperties": patterns}))
    pending = compiler.start(slow)
    assert compiler.start(YES).poll() is not None
    with pytest.raises(InvalidRequest, match=r"more than 0\.25 s"):
        pending.future.result(timeout=120)
    with pytest.raises(InvalidRequest, match=r"more than 0\.25 s"):
        compiler.start(slow).poll()
    assert not compiled(compiler, GuideSource("regex", "no")).is_complete


@pytest.mark.parametrize("compiler", [0.25], indirect=True)
def test_a_grammar_that_is_valid_at_once_but_slow_to_start_is_refused(compiler):
    lark = 'start: <|im_start|> <[1]> %json {"type": "integer", "multipleOf": 123456789}'
    with pytest.raises(InvalidRequest, match=r"more than 0\.25 s"):
        compiled(compiler, GuideSource("grammar", lark))


def test_a_grammar_that_would_overflow_the_stack_is_refused(compiler):
    chain = "".join(f'a{number}: a{number + 1} "x"?\n' for number in range(20_000))
    with pytest.raises(InvalidRequest, match="nests too deeply"):
        compiled(compiler, GuideSource("grammar", f'start: a0\n{chain}a20000: "y"'))
    assert not compiled(compiler, YES).is_complete


def test_a_matcher_that_gives_up_raises_instead_of_allowing_eos():
    rules = {f"r{number}": f'"b" r{number} | "c"' for number in range(8000)}  # more at once than llguidance follows
    lark = "\n".join([f"start: /[ax]/ /[ax]/ ({' | '.join(rules)})", *map(": ".join, rules.items())])
    matcher = engine_guides(byte_level()).matcher(GuideSource("grammar", lark))
    for _ in range(2):
        with pytest.raises(InvalidRequest, match="cannot go on"):
            for token_id in byte_level().encode("a") * 3:
                matcher.advance(token_id)
    assert not matcher.is_complete


def test_a_guide_whose_masks_grow_slow_is_stopped(compiler, monkeypatch):
    monkeypatch.setattr("baton.guides.budget.SECONDS_PER_MASK", 0.0001)
    monkeypatch.setattr("baton.guides.budget.RESERVE_SECONDS", 0.05)
    matcher = compiled(compiler, GuideSource("grammar", 'start: e\ne: e e | "a"'))
    with pytest.raises(InvalidRequest, match=r"more than 0\.1 ms a token"):
        for token_id in byte_level().encode("a") * 1500:
            matcher.advance(token_id)


def test_llguidance_is_not_imported_until_a_guide_is_compiled():
    script = "import sys, baton.guides as g; g.GuideCompiler({}, [2]); sys.exit('llguidance' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
