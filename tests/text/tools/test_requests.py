"""What a client sends about tools, and what the chat template gets."""

import copy
import json
import re

import pytest

from baton.frontend.prompts import ChatRenderer, Conversation
from baton.request.errors import InvalidRequest
from baton.text.tokenizer import Tokenizer
from baton.text.tools import ToolUse, histories
from baton.text.tools.history import AFTER_RESULTS
from tests.guides.support import byte_level
from tests.text.tools.families import FAMILIES, OSLO, TOOLS

USE = ToolUse.from_request(TOOLS)
TURNS = "{% for m in messages %}[{{ m.role }} {{ m.content }}]{% endfor %}"
CALLS = [
    {"id": "call_a", "type": "function", "function": {"name": "weather", "arguments": OSLO}},
    {"id": "call_b", "type": "function", "function": {"name": "now", "arguments": ""}},
]
HISTORY = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": "", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_b", "content": "Noon"},
    {"role": "tool", "tool_call_id": "call_a", "content": "Rain"},
    {"role": "user", "content": "So?"},
]


def prepared(name: str, messages=HISTORY, use=USE):
    before = copy.deepcopy(messages)
    result = next(histories(FAMILIES[name].habits, messages, use))
    assert messages == before
    return result


def rendered(template: str, messages, **fields):
    tokenizer = Tokenizer({**byte_level().files, "chat_template.jinja": template})
    return ChatRenderer(tokenizer).render(Conversation(messages=messages, **fields))


def chat(roles: str):
    names = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
    return [{"role": names[letter], "content": str(index)} for index, letter in enumerate(roles)]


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
        ([{"type": "custom", "custom": {"name": "f", "format": {"type": "grammar"}}}], None, "tools[0].custom.format"),
        ([tool(parameters="{}")], None, "tools[0].function.parameters"),
        ([tool(name=f"f{number}") for number in range(1025)], None, "tools"),
    ],
)
def test_bad_tools_name_their_field(tools, choice, param):
    with pytest.raises(InvalidRequest) as caught:
        ToolUse.from_request(tools, choice)
    assert caught.value.param == param


def test_allowed_tools_narrow_the_calls_but_not_the_prompt():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    use = ToolUse.from_request(TOOLS, choice)
    assert (use.mode, list(use.tools), use.shown) == ("required", ["weather.alarm", "now"], TOOLS)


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
    schema = ToolUse.from_request([tool(parameters=parameters)]).tools["f"].schema
    assert schema.get("additionalProperties", True) is extra


def test_a_template_gets_arguments_as_objects_and_a_custom_tools_input_as_one():
    custom = {"id": "c", "type": "custom", "custom": {"name": "run", "input": "ls"}}
    messages = prepared("qwen", [*HISTORY, {"role": "assistant", "content": "", "tool_calls": [custom]}])
    assert messages[2:-1] == HISTORY[2:]
    assert [call["function"]["arguments"] for call in messages[1]["tool_calls"]] == [json.loads(OSLO), {}]
    assert messages[-1]["tool_calls"][0]["function"] == {"name": "run", "arguments": {"input": "ls"}}


def test_llama_gets_one_call_a_turn_each_with_its_result():
    messages = prepared("llama3")
    turns = [message["content"] or [call["id"] for call in message["tool_calls"]] for message in messages]
    assert turns == ["Weather?", ["call_a"], "Rain", ["call_b"], "Noon", "So?"]


def test_mistral_gets_ids_of_nine_characters_that_still_pair_up():
    messages = prepared("mistral")
    first, second = (call["id"] for call in messages[1]["tool_calls"])
    assert [message["tool_call_id"] for message in messages[2:4]] == [second, first] and first != second
    assert re.fullmatch("[a-zA-Z0-9]{9}", first)


def test_a_template_without_tools_gets_a_plain_chat():
    system, _, calls, results = prepared("generic")
    assert '{"name": "weather", "description": "Today\'s", "parameters": {' in system["content"]
    assert calls == {"role": "assistant", "content": FAMILIES["generic"].two_calls}
    both = "Result of now: Noon\nResult of weather: Rain\n"
    assert results == {"role": "user", "content": both + "So?"}
    assert prepared("generic", HISTORY[:-1])[3:] == [{"role": "user", "content": both + AFTER_RESULTS}]


def test_the_generic_prompt_follows_a_system_message_and_is_absent_without_calls():
    assert rendered(TURNS, chat("su"), tools=TOOLS)[0].startswith("[system 0\n\nYou can call")
    assert rendered(TURNS, chat("su"), tools=TOOLS, tool_choice="none")[0] == "[system 0][user 1]"


def refusing(condition: str) -> str:
    return TURNS.replace("[", f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}[")


@pytest.mark.parametrize(
    ("template", "roles", "text"),
    [
        (TURNS, "sudau", "[system 0][user 1][system 2][assistant 3][user 4]"),
        (refusing("m.role == 'system'"), "suau", "[user 0\n\n1][assistant 2][user 3]"),
        (refusing("m.role == 'system' and not loop.first"), "sdus", "[system 0\n\n1][user 2\n\n3]"),
        (TURNS.replace("messages", "messages if m.role != 'system'"), "uasu", "[user 0][assistant 1][user 2\n\n3]"),
        (
            refusing("(m.role == 'user') != (loop.index0 is even)"),
            "auuaa",
            "[user ...][assistant 0][user 1\n\n2][assistant 3\n\n4]",
        ),
    ],
)
def test_every_message_stays_in_its_place_whatever_the_template_takes(template, roles, text):
    assert rendered(template, chat(roles))[0] == text


@pytest.mark.parametrize(
    ("content", "text"),
    [({"é": 1}, '{"é": 1}'), (12, "12"), (["a", 1], '["a", 1]'), ([{"type": "text", "text": "a"}], "a"), (None, "")],
)
def test_a_tools_result_may_be_any_json(content, text):
    assert rendered(TURNS, [{"role": "tool", "content": content}])[0].startswith(f"[user Result of the call: {text}\n")


def test_a_thinking_part_in_the_history_is_reasoning():
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "redacted_thinking"}, {"type": "text", "text": "Hi"}]
    template = TURNS.replace("]", " {{ m.reasoning_content }}]")
    assert rendered(template, [{"role": "assistant", "content": parts}])[0] == "[assistant Hi Hm]"


@pytest.mark.parametrize(
    ("last", "end", "thinking", "written"),
    [
        ({"content": "<think>\nIt is"}, "<think>\nIt is", "begun", "\nIt is"),
        ({"content": "<think>a</think>\n\nYes, "}, "Yes, ", "never", "Yes, "),
        ({"reasoning_content": "It is"}, "[assistant <think>\nIt is", "begun", "It is"),
    ],
)
def test_a_continued_message_inside_an_open_thought_stays_reasoning(last, end, thinking, written):
    template = TURNS + "{% if add_generation_prompt %}[assistant <think>\n{% endif %}"
    text, plan = rendered(template, [*chat("u"), {"role": "assistant", **last}], continue_final_message=True)
    assert text.endswith(end) and (plan.shape.thinking, plan.shape.written) == (thinking, written)


def test_a_cut_call_can_be_sent_back_but_one_without_a_name_cannot():
    cut = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": '{"a'}}]}
    assert prepared("qwen", [cut])[0]["tool_calls"] == cut["tool_calls"]
    with pytest.raises(InvalidRequest, match=re.escape("messages[0].tool_calls[0]")):
        prepared("qwen", [{"role": "assistant", "tool_calls": [{"id": "a"}]}])
