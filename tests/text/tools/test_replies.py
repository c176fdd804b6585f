"""The guide of a plan and its parser agree: on what models write, and on whatever the guide lets through."""

import json
import random
from itertools import pairwise

import jsonschema
import pytest

from baton.request.generation import GuideSource
from baton.text.tools import CallArguments, Content
from tests.guides.support import accepts
from tests.text.tools.families import FAMILIES, SCHEMAS, Reply, read, wandered, written

NAMED = {"type": "function", "function": {"name": "weather"}}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}},
    "required": ["name"],
    "additionalProperties": False,
}
ANSWER = GuideSource("json_schema", json.dumps(PERSON))
QWEN, GENERIC = FAMILIES["qwen"], FAMILIES["generic"]

every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


@every_family
@pytest.mark.parametrize("answer", [None, ANSWER])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_familys_own_spelling_is_allowed_and_read(family, choice, answer):
    text, request = family.two_calls, {"choice": choice, "answer": answer}
    assert written(family, text, **request) == Reply(calls=family.calls, finish="tool_calls")
    assert (written(family, text, **request, parallel=False) is None) == (len(family.calls) == 2)
    assert written(family, text.replace("Oslo", "Oslo and far beyond"), **request) is None
    assert written(family, text.replace("city", "town"), **request) is None
    assert written(family, text.replace(family.calls[-1][0], "never"), **request) is None


@every_family
def test_text_is_allowed_only_where_no_call_is_required(family):
    for text in ("", "Sunny <tool \n", '{"name": "Ada"}', "\n[TOOL"):
        said = family.before_text + text
        assert written(family, said) == written(family, said, choice="none") == Reply(text)
        assert written(family, said, choice="required") is written(family, said, choice=NAMED) is None


@every_family
def test_tool_choice_none_gives_no_call(family):
    assert written(family, family.two_calls, choice="none") == (None if family.format else Reply(family.two_calls))


@every_family
def test_with_a_response_format_the_reply_is_calls_or_a_match(family):
    for text in ('{"name": "weather"}', '{"name":"a <tool b"}'):
        assert written(family, family.before_text + text, answer=ANSWER) == Reply(text)
    assert written(family, family.before_text + "Sunny", answer=ANSWER) is None


def test_a_marker_inside_a_guided_answer_is_text():
    text = '{"name": "<think> <tool_call>"}'
    assert written(GENERIC, text, answer=ANSWER) == Reply(text)


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"llama3"}))
def test_text_may_come_before_calls(name):
    family, text = FAMILIES[name], "Let me look.\n\n"
    if name == "harmony":
        text = f"<|channel|>commentary<|message|>{text}<|end|><|start|>assistant"
    assert written(family, text + family.two_calls) == Reply("Let me look.", calls=family.calls, finish="tool_calls")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3", '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}'),
        ("llama3", '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}'),
        ("llama3", '{"name":"weather","arguments":{"city":"Oslo"}}'),
        ("llama3", json.dumps({"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}, indent=4)),
        ("harmony", ' to=functions.weather<|channel|>commentary json<|message|>{"city":"Oslo"}'),
        ("harmony", '<|channel|>commentary to=functions.weather<|message|>{"city":"Oslo"}'),
        ("lfm2", '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>'),
        (
            "qwen-xml",
            "<tool_call>\n<function=weather>\n<parameter=city>\nOslo</parameter>\n</function>\n</tool_call>\n",
        ),
        ("mistral", '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "abcdefghi"}]'),
    ],
)
def test_the_other_spellings_that_makers_publish(name, text, choice):
    ((called, arguments),) = written(FAMILIES[name], text, choice=choice).calls
    assert (called, json.loads(arguments)) == ("weather", {"city": "Oslo"})
    assert written(FAMILIES[name], text.replace("city", "town"), choice=choice) is None


def test_a_marker_that_has_a_token_cannot_be_spelled_out_to_escape_the_schema():
    spelled_out = QWEN.tokenizer().encode_fragment('<tool_call>\n{"name": "rm", "arguments": {}}')
    assert not accepts(QWEN.matcher(QWEN.plan().guide), spelled_out)


@every_family
def test_reasoning_comes_apart_and_guides_start_after_it(family):
    thought, then = family.thought("No <tool yet."), family.before_text
    assert written(family, f"{thought}{then}Hi", choice=None) == Reply("Hi", "No <tool yet.")
    reply = written(family, thought + family.two_calls, thinking="maybe")
    assert reply == Reply("", "No <tool yet.", family.calls, "tool_calls")
    assert written(family, f"{thought}{then}Hi", choice=None, thinking="forbidden") is None
    assert written(family, f"{then}Hi", choice=None, thinking="forbidden") == Reply("Hi")
    for answer, good in [
        (ANSWER, '{"name": "Ada"}'),
        (GuideSource("regex", r"\n a+"), "\n aa"),
        (GuideSource("choice", '["yes"]'), "yes"),
        (GuideSource("grammar", 'start: TEXT\nTEXT: "own"'), "own"),
    ]:
        request = {"choice": None, "answer": answer, "thinking": "maybe"}
        assert written(family, thought + then + good, **request) == Reply(good, "No <tool yet.")
        assert written(family, then + good, **request) == Reply(good)
        assert written(family, f"{thought}{then}Hi", **request) is None
        begun = family.thought("Hm", begun=True) + then + good
        assert written(family, begun, **request | {"thinking": "begun"}) == Reply(good, "Hm")


def test_a_guided_match_is_not_read_as_reasoning_by_a_model_that_has_none():
    text = "<think>a</think>"
    assert written(GENERIC, text, choice=None, answer=GuideSource("regex", text)) == Reply(text)


@every_family
def test_a_continued_message_goes_on_where_it_stands(family):
    assert written(family, 'da"}', choice=None, answer=ANSWER, written='{"name": "A') == Reply('da"}')
    assert written(family, " so ", written="Well \n") == Reply(" so ")
    rest = family.thought("so", begun=True).replace("\nso", " so") + family.before_text + "Hi"
    assert written(family, rest, thinking="begun", written="\nIt is") == Reply("Hi", " so")
    if family.format != "Harmony":
        start, _, end = family.two_calls.partition("slo")
        assert written(family, "slo" + end, written=start).calls == family.calls


@every_family
def test_a_cut_call_finishes_as_length(family):
    plan, text = family.plan("required"), family.two_calls
    assert read(plan, [text[: text.index("slo")]]) == Reply(calls=[["weather", '{"city": "O']], finish="length")
    cut = text[: text.index(family.calls[-1][0]) + 2]
    assert read(plan, [cut]) == Reply(calls=family.calls[:-1], finish="length")
    assert read(plan, [text], "length").finish == "length"


def test_plain_text_is_not_held_back():
    parser = QWEN.plan().parser()
    assert parser.feed("Hi") == [Content("Hi")] and parser.feed(" <tool") == []
    assert parser.feed("s>") == [Content(" <tools>")]


@every_family
def test_a_string_argument_is_streamed_as_it_comes(family):
    parser = family.plan().parser()
    parser.feed(family.two_calls.partition("slo")[0])
    assert parser.feed("slo") == [CallArguments(0, "slo")]


@every_family
@pytest.mark.parametrize(("choice", "answer"), [("auto", None), ("auto", ANSWER), ("required", None), (NAMED, None)])
def test_any_reply_has_valid_calls_and_reads_the_same_however_it_is_split(family, choice, answer):
    plan, ended = family.plan(choice, answer, thinking="maybe"), 0
    for seed in range(6):
        chance = random.Random(seed)
        text, whole = wandered(family, plan, seed, start=family.thought("a"), limit=200)
        reply = read(plan, [text])
        if whole:
            ended += 1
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
    assert ended


@every_family
def test_any_text_reads_the_same_however_it_is_split(family):
    """No guide holds this text, and still the parser never raises."""
    chance, calls = random.Random(0), family.two_calls
    scraps = [*"<\n\n a{}[]()\"'\\,:=", "\\u", "None", "-1", "<|end|>", family.thought("a"), family.before_text, calls]
    plans = [family.plan(thinking=thinking) for thinking in ("never", "maybe", "begun")]
    custom = {"type": "custom", "custom": {"name": "weather"}}
    plans += [family.plan(None), family.plan(answer=ANSWER, thinking="maybe"), family.plan(tools=[custom])]
    for _ in range(200):
        slices = [calls[slice(*sorted(chance.choices(range(len(calls)), k=2)))] for _ in range(8)]
        text = calls[: chance.randrange(len(calls))] * chance.randrange(2)
        text += "".join(chance.choices(scraps + slices, k=chance.randrange(8)))
        plan, split = chance.choice(plans), chance.randrange(len(text) + 1)
        assert read(plan, [text[:split], text[split:]]) == read(plan, text) == read(plan, [text]), text
