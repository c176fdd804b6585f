"""Tools and guides from end to end: the official client, a real server, and a model that was never taught tools."""

import json
import re
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest

from baton.guides import Guide
from tests.guides.support import accepts
from tests.support.models import SMOLLM
from tests.support.openai_server import client_of, smollm_server


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]


class Weather(pydantic.BaseModel):
    place: Place  # a reference into $defs
    days: int = pydantic.Field(ge=1, le=9)


class Verdict(pydantic.BaseModel):
    umbrella: bool


TOOLS = [openai.pydantic_function_tool(Weather)]
QUESTION = [{"role": "user", "content": "Weather in Oslo for 2 days?"}]
ASK = {"model": SMOLLM, "messages": QUESTION, "temperature": 0, "max_tokens": 90}
NAMED = {"type": "function", "function": {"name": "Weather"}}


@pytest.fixture(scope="module")
def chat():
    return client_of(smollm_server()).chat.completions


def leaning_to(*texts: str) -> dict[str, int]:
    """A logit bias for the first token of each text."""
    return {str(smollm_server().call("/tokenize", {"prompt": text})[1]["tokens"][0]): 100 for text in texts}


def test_a_call_its_result_and_a_parsed_answer(chat):
    (choice,) = chat.parse(**ASK, tools=TOOLS, tool_choice="required", parallel_tool_calls=False).choices
    (call,) = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)

    history = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    (choice,) = chat.parse(
        **ASK | {"messages": history}, tools=TOOLS, tool_choice="none", response_format=Verdict
    ).choices
    assert isinstance(choice.message.parsed, Verdict) and not choice.message.tool_calls


def test_a_streamed_call_names_itself_once_and_equals_the_unstreamed(chat):
    with chat.stream(**ASK, tools=TOOLS, tool_choice=NAMED) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    first, *rest = (call for chunk in chunks for choice in chunk.choices for call in choice.delta.tool_calls or [])
    assert (first.index, first.type, first.function.name, first.id) == (0, "function", "Weather", streamed.id)
    assert rest and all((call.index, call.id, call.function.name) == (0, None, None) for call in rest)
    (whole,) = chat.parse(**ASK, tools=TOOLS, tool_choice=NAMED).choices[0].message.tool_calls
    assert streamed.function == whole.function


def test_parallel_calls_have_their_own_ids_and_a_cut_one_finishes_as_length(chat):
    more_calls = leaning_to("\n")
    (choice,) = chat.create(
        **ASK | {"max_tokens": 130}, tools=TOOLS, tool_choice="required", logit_bias=more_calls
    ).choices
    calls = choice.message.tool_calls
    assert choice.finish_reason == "length" and len({call.id for call in calls}) == len(calls) >= 2
    for call in calls[:2]:
        Weather.model_validate_json(call.function.arguments)


@pytest.mark.parametrize("opening", ["<", '{"'])
def test_with_tools_and_a_response_format_the_model_chooses(chat, opening):
    request = {"tools": TOOLS, "response_format": Verdict, "parallel_tool_calls": False}
    message = chat.parse(**ASK, **request, logit_bias=leaning_to(opening)).choices[0].message
    assert (bool(message.tool_calls), isinstance(message.parsed, Verdict)) == (opening == "<", opening != "<")


def test_with_auto_the_model_may_just_talk(chat):
    request = ASK | {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 8}
    message = chat.create(**request, tools=TOOLS, logit_bias=dict.fromkeys(leaning_to("<"), -100)).choices[0].message
    assert message.content and not message.tool_calls


@pytest.mark.parametrize(
    ("kind", "source"),
    [("regex", r"\d{2} °C"), ("choice", ["rain", "sun"]), ("grammar", 'start: "(" /[a-z]{3}/ ")"')],
)
def test_a_servers_reply_is_a_match_of_the_public_guide(chat, kind, source):
    fields = {"structured_outputs": {kind: source}, "return_token_ids": True}
    (choice,) = chat.create(**ASK, extra_body=fields).choices
    assert choice.finish_reason == "stop" and accepts(getattr(Guide, kind)(source, SMOLLM), choice.token_ids)
    assert re.fullmatch(r"[0-9]{2} °C|rain|sun|\([a-z]{3}\)", choice.message.content)


def test_a_constant_that_spells_a_special_token_is_text(chat):
    response_format = {"type": "json_schema", "json_schema": {"name": "end", "schema": {"const": "a<|im_end|>b"}}}
    assert json.loads(chat.create(**ASK, response_format=response_format).choices[0].message.content) == "a<|im_end|>b"


def test_a_tool_that_cannot_be_enforced_is_a_400_before_the_stream_only_if_it_is_strict(chat):
    tool = {"type": "function", "function": {"name": "tag", "parameters": {"properties": {"a": {"uniqueItems": True}}}}}
    assert chat.create(**ASK | {"max_tokens": 2}, tools=[tool]).choices
    tool["function"]["strict"] = True
    with pytest.raises(openai.BadRequestError, match=r"tag.*uniqueItems"):
        chat.create(**ASK, tools=[tool], stream=True)


def test_a_custom_tools_call_is_raw_text_in_its_grammar(chat):
    form = {"type": "grammar", "grammar": {"syntax": "lark", "definition": 'start: "say \\"" /[a-z]{1,5}/ "\\"\\n"'}}
    tools = [{"type": "custom", "custom": {"name": "run", "format": form}}]
    (choice,) = chat.create(**ASK, tools=tools, tool_choice={"type": "custom", "custom": {"name": "run"}}).choices
    assert re.fullmatch('say "[a-z]{1,5}"\n', choice.message.tool_calls[0].custom.input)


def test_a_guide_goes_on_from_a_continued_message(chat):
    messages = [*QUESTION, {"role": "assistant", "content": '{"umbre'}]
    response_format = {"type": "json_schema", "json_schema": {"name": "v", "schema": Verdict.model_json_schema()}}
    reply = chat.create(
        **ASK | {"messages": messages},
        response_format=response_format,
        logit_bias=leaning_to("}"),
        extra_body={"continue_final_message": True},
    )
    Verdict.model_validate_json('{"umbre' + reply.choices[0].message.content)


def test_the_manuals_examples_run():
    docs = Path(__file__).parents[3] / "docs"
    page = "".join((docs / name).read_text(encoding="utf-8") for name in ("tool-calls.md", "structured-output.md"))
    names = {"__name__": "manual"}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code.replace("http://127.0.0.1:8000", smollm_server().url), names)
    assert 0 <= names["reply"].choices[0].message.parsed.age <= 30 and names["guide"].is_complete
