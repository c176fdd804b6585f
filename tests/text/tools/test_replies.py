"""The guide of a plan and its parser agree: on what models write, and on whatever the guide lets through."""

import json
import random
from itertools import pairwise

import jsonschema
import pytest

from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource
from baton.text.tools import Content, ToolUse, plan_reply
from tests.guides.support import accepts, text_of, wander
from tests.text.tools.families import FAMILIES, OSLO, SCHEMAS, TWO_CALLS, Family, Reply, read

NAMED = {"type": "function", "function": {"name": "weather"}}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}},
    "required": ["name"],
    "additionalProperties": False,
}
ANSWER = GuideSource("json_schema", json.dumps(PERSON))
QWEN, LLAMA3, GENERIC = FAMILIES["qwen"], FAMILIES["llama3"], FAMILIES["generic"]

every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def written(family: Family, text: str, **request) -> Reply | None:
    """What comes of a model that wants to write `text`. None if the guide stops it."""
    plan = family.plan(**request)
    if plan.guide and not accepts(family.matcher(plan.guide, force_tokens=False), family.encode(text)):
        return None
    assert read(plan, text) == read(plan, [text])
    return read(plan, [text])


@every_family
@pytest.mark.parametrize("answer", [None, ANSWER])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_familys_own_spelling_is_allowed_and_read(family, choice, answer):
    assert written(family, family.two_calls, choice=choice, answer=answer) == Reply(
        calls=TWO_CALLS, finish="tool_calls"
    )
    assert written(family, family.two_calls, choice=choice, answer=answer, parallel=False) is None
    assert written(family, family.two_calls.replace(OSLO, '{"city": 1}'), choice=choice, answer=answer) is None
    assert written(family, family.two_calls.replace("now", "never"), choice=choice, answer=answer) is None


@every_family
def test_text_is_allowed_only_where_no_call_is_required(family):
    for text in ("", "Sunny <tool \n", '{"name": "Ada"}', "\n[TOOL"):
        assert written(family, text) == written(family, text, choice="none") == Reply(text)
        assert written(family, text, choice="required") is written(family, text, choice=NAMED) is None


@every_family
def test_tool_choice_none_gives_no_call(family):
    assert written(family, family.two_calls, choice="none") in (None, Reply(family.two_calls))


@every_family
def test_with_a_response_format_the_reply_is_calls_or_a_match(family):
    for text in ('{"name": "weather"}', '{"name":"a <tool b"}'):
        assert written(family, text, answer=ANSWER) == Reply(text)
    assert written(family, "Sunny", answer=ANSWER) is None


def test_a_marker_inside_a_guided_answer_is_text():
    text = '{"name": "<think> <tool_call>"}'
    assert written(GENERIC, text, answer=ANSWER) == Reply(text)


@pytest.mark.parametrize("name", ["generic", "qwen", "mistral", "mistral-args"])
def test_text_may_come_before_calls(name):
    reply = written(FAMILIES[name], "Let me look.\n\n" + FAMILIES[name].two_calls)
    assert reply == Reply("Let me look.", calls=TWO_CALLS, finish="tool_calls")


def test_llama_may_start_with_its_python_tag():
    assert written(LLAMA3, "<|python_tag|>" + LLAMA3.two_calls).calls == TWO_CALLS


def test_a_marker_that_has_a_token_cannot_be_spelled_out_to_escape_the_schema():
    spelled_out = QWEN.tokenizer().encode_fragment('<tool_call>\n{"name": "rm", "arguments": {}}')
    assert not accepts(QWEN.matcher(QWEN.plan().guide), spelled_out)


@every_family
def test_reasoning_comes_apart_and_guides_start_after_it(family):
    thought = "<think>\nNo <tool yet.\n</think>\n\n"
    assert written(family, thought + "Hi", choice=None) == Reply("Hi", "No <tool yet.")
    assert written(family, thought + family.two_calls, think=True) == Reply(
        "", "No <tool yet.", TWO_CALLS, "tool_calls"
    )
    for answer, good in [
        (ANSWER, '{"name": "Ada"}'),
        (GuideSource("regex", r"\n a+"), "\n aa"),
        (GuideSource("choice", '["yes"]'), "yes"),
        (GuideSource("grammar", 'start: TEXT\nTEXT: "own"'), "own"),
    ]:
        request = {"choice": None, "answer": answer, "think": True}
        assert written(family, thought + good, **request) == Reply(good, "No <tool yet.")
        assert written(family, good, **request) == Reply(good)
        assert written(family, thought + "Hi", **request) is None
        assert written(family, "Hm</think>\n\n" + good, **request, prompt="<think>\n") == Reply(good, "Hm")
        assert written(family, thought + good, **request, prompt="<think>\n\n</think>\n\n") is None


def test_a_guided_match_is_not_read_as_reasoning_by_a_model_that_has_none():
    text = "<think>a</think>"
    assert written(GENERIC, text, choice=None, answer=GuideSource("regex", text)) == Reply(text)


@every_family
def test_a_cut_call_finishes_as_length(family):
    plan, text = family.plan("required"), family.two_calls
    assert read(plan, [text[: text.index("slo")]]) == Reply(calls=[["weather", '{"city": "O']], finish="length")
    assert read(plan, [text[: text.index("now") + 2]]) == Reply(calls=TWO_CALLS[:1], finish="length")
    assert read(plan, [text], "length").finish == "length"


def test_plain_text_is_not_held_back():
    parser = QWEN.plan().parser()
    assert parser.feed("Hi") == [Content("Hi")] and parser.feed(" <tool") == []
    assert parser.feed("s>") == [Content(" <tools>")]


@every_family
@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize(("choice", "answer"), [("auto", None), ("auto", ANSWER), ("required", None), (NAMED, None)])
def test_any_reply_has_valid_calls_and_reads_the_same_however_it_is_split(family, choice, answer, think):
    tokenizer, plan = family.tokenizer(), family.plan(choice, answer, think=think)
    for seed in range(12):
        chance = random.Random(seed)
        matcher, start = family.matcher(plan.guide, force_tokens=seed % 2 == 0), []
        if think and seed % 4 == 1:  # chance alone never spells a closing tag
            start = family.encode("<think> a\n</think>")
            matcher.replay(start)
        elif think and not matcher.allows(tokenizer.added_tokens.get("<think>", -1)):
            start = family.encode("<think></think>")
            matcher.replay(start)
        token_ids = start + wander(matcher, tokenizer, seed)
        hidden = tokenizer.special_ids - plan.visible_ids
        text = text_of(tokenizer, [token_id for token_id in token_ids if token_id not in hidden])

        reply = read(plan, [text])
        for name, arguments in reply.calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
        assert reply.finish == ("tool_calls" if reply.calls else "stop"), text
        assert choice == "auto" or (reply.calls and not reply.content), text
        assert choice != NAMED or [name for name, _ in reply.calls] == ["weather"], text
        if answer and not reply.calls:
            jsonschema.validate(json.loads(reply.content), PERSON)

        for cut in (text, text[: chance.randrange(len(text) + 1)]):
            places = [0, *sorted(chance.choices(range(len(cut) + 1), k=6)), len(cut)]
            assert read(plan, [cut[a:b] for a, b in pairwise(places)]) == read(plan, cut) == read(plan, [cut]), cut


@every_family
def test_any_text_reads_the_same_however_it_is_split(family):
    chance = random.Random(0)
    scraps = ["<think>", "</think>", "<", "</th", "\n", "\n", " ", "a", "{", '"', "<tool", "[TOOL", family.two_calls]
    plans = [family.plan(), family.plan(think=True), family.plan(think=True, prompt="<think>"), family.plan(None)]
    plans.append(family.plan(answer=ANSWER, think=True))
    for _ in range(300):
        text, plan = "".join(chance.choices(scraps, k=chance.randrange(8))), chance.choice(plans)
        split = chance.randrange(len(text) + 1)
        assert read(plan, [text[:split], text[split:]]) == read(plan, text) == read(plan, [text]), text


def test_a_keyword_that_cannot_be_enforced_is_refused_with_its_tool():
    parameters = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    use = ToolUse.from_request([{"function": {"name": "a"}}, {"function": {"name": "tag", "parameters": parameters}}])
    with pytest.raises(InvalidRequest, match=r"'tag'.*uniqueItems"):
        QWEN.matcher(plan_reply(QWEN.tokenizer(), QWEN.template, "", use, None).guide)
