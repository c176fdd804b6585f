"""What a client sends about tools, and what the chat template gets."""

import copy
import json
import re

import pytest

from baton.request.errors import InvalidRequest
from baton.text.tools import ToolUse, prepare_chat
from baton.text.tools.prompt import AFTER_RESULTS
from tests.text.tools.families import FAMILIES, OSLO, TOOLS

USE = ToolUse.from_request(TOOLS)
CALLS = [
    {"id": "call_a", "type": "function", "function": {"name": "weather", "arguments": OSLO}},
    {"id": "call_b", "type": "function", "function": {"name": "now", "arguments": ""}},
]
HISTORY = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_b", "content": "Noon"},
    {"role": "tool", "tool_call_id": "call_a", "content": "Rain"},
    {"role": "user", "content": "So?"},
]


def prepared(name: str, messages=HISTORY, use=USE):
    before = copy.deepcopy(messages)
    result = prepare_chat(FAMILIES[name].template, messages, use)
    assert messages == before
    return result


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


@pytest.mark.parametrize(
    ("tools", "choice", "param"),
    [
        (None, "required", "tool_choice"),
        (TOOLS, "any", "tool_choice"),
        (TOOLS, {"type": "function", "function": {"name": "missing"}}, "tool_choice"),
        (TOOLS, {"type": "function", "function": "now"}, "tool_choice.function.name"),
        (["now"], None, "tools[0]"),
        ([{"type": "web_search"}], None, "tools[0].type"),
        ([tool(name='a"b')], None, "tools[0].function.name"),
        ([tool(), tool()], None, "tools[1].function.name"),
        ([tool(parameters={"type": "string"})], None, "tools[0].function.parameters"),
        ([tool(parameters="{}")], None, "tools[0].function.parameters"),
        ([tool(name=f"f{number}") for number in range(129)], None, "tools"),
    ],
)
def test_bad_tools_name_their_field(tools, choice, param):
    with pytest.raises(InvalidRequest) as caught:
        ToolUse.from_request(tools, choice)
    assert caught.value.param == param


def test_allowed_tools_narrow_the_calls_but_not_the_prompt():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    use = ToolUse.from_request(TOOLS, choice)
    assert (use.mode, list(use.schemas), use.tools) == ("required", ["weather.alarm", "now"], TOOLS)


@pytest.mark.parametrize(
    ("parameters", "extra"),
    [
        (None, False),
        ({"properties": {"a": {}}}, False),
        ({"properties": {"a": {}}, "additionalProperties": True}, True),
        ({"properties": {"a": {}}, "required": ["b"]}, True),
        ({"type": "object"}, True),
    ],
)
def test_a_function_gets_unlisted_arguments_only_if_it_asks(parameters, extra):
    schema = json.loads(ToolUse.from_request([tool(parameters=parameters)]).schemas["f"])
    assert schema.get("additionalProperties", True) is extra


def test_a_template_with_tools_gets_them_as_sent_and_arguments_as_objects():
    messages, tools = prepared("qwen")
    assert tools == TOOLS and messages[2:] == HISTORY[2:]
    assert [call["function"]["arguments"] for call in messages[1]["tool_calls"]] == [json.loads(OSLO), {}]


def test_a_template_that_reads_every_tools_parameters_finds_some():
    _, tools = prepare_chat("{% for tool in tools %}{{ tool.parameters.properties }}<tool_call>", HISTORY, USE)
    assert tools[0] == TOOLS[0] and tools[2]["function"]["parameters"] == {"type": "object", "properties": {}}


def test_llama_gets_one_call_a_turn_each_with_its_result():
    messages, _ = prepared("llama3")
    turns = [message["content"] or [call["id"] for call in message["tool_calls"]] for message in messages]
    assert turns == ["Weather?", ["call_a"], "Rain", ["call_b"], "Noon", "So?"]


def test_mistral_gets_ids_of_nine_characters_that_still_pair_up():
    messages, _ = prepared("mistral")
    first, second = (call["id"] for call in messages[1]["tool_calls"])
    assert [message["tool_call_id"] for message in messages[2:4]] == [second, first] and first != second
    assert re.fullmatch("[a-zA-Z0-9]{9}", first)


def test_a_template_without_tools_gets_a_plain_chat():
    messages, tools = prepared("generic")
    assert tools is None and [message["role"] for message in messages] == ["user", "assistant", "user"]
    assert '{"name": "weather", "description": "Today\'s", "parameters": {' in messages[0]["content"]
    assert messages[0]["content"].endswith("\n\nWeather?")
    assert messages[1] == {"role": "assistant", "content": FAMILIES["generic"].two_calls}
    results = "Result of now: Noon\nResult of weather: Rain\n"
    assert messages[2]["content"] == results + "So?"
    assert prepared("generic", HISTORY[:-1])[0][2:] == [{"role": "user", "content": results + AFTER_RESULTS}]


@pytest.mark.parametrize(
    ("template", "roles"),
    [
        ("{% if role != 'system' %}", ["system", "user"]),
        ("{% if role == 'system' %}{{ raise_exception('System role not supported') }}", ["user"]),
    ],
)
def test_the_generic_prompt_is_a_system_message_where_the_template_takes_one(template, roles):
    messages, _ = prepare_chat(template, HISTORY[:1], USE)
    assert [message["role"] for message in messages] == roles and messages[0]["content"].startswith("You can call")


def test_the_generic_prompt_follows_a_system_message_and_is_absent_without_calls():
    chat = [{"role": "system", "content": "Be brief."}, HISTORY[0]]
    assert prepared("generic", chat)[0][0]["content"].startswith("Be brief.\n\nYou can call")
    assert (
        prepared("generic", chat, ToolUse.from_request(TOOLS, "none"))
        == prepared("generic", chat, None)
        == (chat, None)
    )


def test_a_format_that_is_not_known_falls_back_to_the_generic_prompt():
    assert prepare_chat("{{ tools }} <tool_call><function=", HISTORY, USE) == prepared("generic")


def test_a_cut_call_can_be_sent_back_but_one_without_a_name_cannot():
    cut = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a'}}]}
    assert prepared("qwen", [cut])[0][0]["tool_calls"] == cut["tool_calls"]
    with pytest.raises(InvalidRequest, match=re.escape("messages[0].tool_calls[0]")):
        prepared("qwen", [{"role": "assistant", "tool_calls": [{"id": "a"}]}])
